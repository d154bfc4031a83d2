// A workgroup chooses the token of a row. A cut keeps the tokens that rank before one with its logit
// and its id. A token that top-k or top-p excludes is the next cut, and the same noise draws again.

struct Cut {
  logit: f32,
  token: u32,
}

var<private> summaries: u32;
var<private> top: f32;

fn keeps(cut: Cut, token: u32) -> bool {
  let logit = logit_of(token);
  return logit > cut.logit || (logit == cut.logit && token < cut.token);
}

/// Of pairs of a value and a token. Among equals, the lowest token.
fn better(best: vec2f, other: vec2f) -> vec2f { return select(best, other, other.x > best.x); }
fn best_of_all(own: vec2f) -> vec2f {
  let most = team_max(own.xxxx).x;
  return vec2f(most, -team_max(vec4f(select(LOWEST.x, -own.y, own.x == most))).x);
}

/// How many tokens it keeps, and their weight.
fn measure(cut: Cut) -> vec2f {
  var sums = vec2f();
  for (var chunk = thread; 4u * chunk < given.chunks_size; chunk += THREADS) {
    if chunks_quad(summaries, chunk).x < cut.logit { continue; }
    for (var token = chunk * CHUNK; token < end_of(chunk); token++) {
      if keeps(cut, token) { sums += vec2f(1.0, exp2(log_weight(logit_of(token), top))); }
    }
  }
  return team_sum(sums.xyxy).xy;
}

fn draw_within(cut: Cut) -> u32 {
  var best = vec2f(LOWEST.x, 0.0);
  for (var chunk = thread; 4u * chunk < given.chunks_size; chunk += THREADS) {
    let summary = chunks_quad(summaries, chunk);
    if summary.x < cut.logit { continue; }
    var tokens = vec2u(chunk * CHUNK, end_of(chunk));
    if keeps(cut, u32(summary.w)) { tokens = u32(summary.w) + vec2u(0u, 1u); }
    for (var token = tokens.x; token < tokens.y; token++) {
      if keeps(cut, token) { best = better(best, vec2f(score_of(token, top), f32(token))); }
    }
  }
  return u32(best_of_all(best).y);
}

/// A logit that none of the top k is below, and their weight. Few chunks reach the first pivots.
fn find_top_k() -> vec2f {
  var low = top - 64.0 / draw.rate;
  if draw.top_k >= given.logits_size {
    var weight = 0.0;
    for (var chunk = thread; 4u * chunk < given.chunks_size; chunk += THREADS) {
      let summary = chunks_quad(summaries, chunk);
      weight += summary.y * exp2(log_weight(summary.x, top));
    }
    return vec2f(low, team_sum(vec4f(weight)).x);
  }
  var high = top;
  var above = vec2f();
  let count = f32(draw.top_k);
  for (var reach = 1.0; above.x < count && (high - low) * draw.rate > 1e-6; reach *= 2.0) {
    let pivot = max(high - reach, (low + high) / 2.0);
    if pivot <= low || pivot >= high { break; }
    let found = measure(Cut(pivot, 0u));
    if found.x > count { low = pivot; } else { high = pivot; above = found; }
  }
  return vec2f(select(low, high, above.x == count),
               above.y + (count - above.x) * exp2(log_weight(high, top)));
}

fn choose(likeliest: u32) -> u32 {
  let top_k = find_top_k();
  var token = draw_within(Cut(max(top_k.x, top - draw.depth), ABSENT));
  while token != likeliest && (draw.top_k < given.logits_size || draw.top_p < 1.0) {
    let cut = Cut(logit_of(token), token);
    let likelier = measure(cut);
    if likelier.x < f32(draw.top_k) && (draw.top_p == 1.0 || likelier.y < draw.top_p * top_k.y) {
      break;
    }
    token = draw_within(cut);
  }
  return token;
}

fn run(group: u32) {
  start_row(group);
  summaries = chunks_row(0u, 0u, group);
  var best = vec2f(LOWEST.x, 0.0);
  for (var chunk = thread; 4u * chunk < given.chunks_size; chunk += THREADS) {
    best = better(best, chunks_quad(summaries, chunk).xz);
  }
  best = best_of_all(best);
  top = best.x;
  var token = best.y;
  if top == NOT_FINITE || top <= -1e34 {
    token = -1.0;
  } else if draw.rate > 0.0 {
    token = f32(choose(u32(token)));
  }
  if thread == 0u { out_set_element(out_row(0u, 0u, 0u) + group, bitcast<u32>(token)); }
}
