// A thread caps and edits a chunk of a row, and leaves its summary.

fn set_logit(token: u32, logit: f32) { logits_set_element(row + token, bitcast<u32>(logit)); }
fn edit_at(number: u32) -> vec4u { return table_words(given.edits + 4u * number + FOUR); }

fn apply_edits(first: u32, end: u32) {
  var range = draw.edits;
  while range.x < range.y {
    let middle = (range.x + range.y) / 2u;
    if edit_at(middle).x < first { range.x = middle + 1u; } else { range.y = middle; }
  }
  for (var number = range.x; number < draw.edits.y; number++) {
    let token = edit_at(number).x;
    if token >= end { break; }
    let edit = bitcast<vec3f>(edit_at(number).yzw);
    let logit = logit_of(token) + edit.x;
    set_logit(token, select(logit / edit.y, logit * edit.y, logit < 0.0) - edit.z);
  }
}

fn run(group: u32) {
  let index = unravel(group * THREADS + thread, given.shape);
  if index.x >= given.shape.x { return; }
  start_row(index.z);
  let first = index.w * CHUNK;
  let end = end_of(index.w);
  var finite = true;
  for (var token = first; token < end; token++) {
    let bits = logits_element(row + token);
    finite &= (bits & 0x7fffffffu) < 0x7f800000u || bits == MINUS_INFINITY;
    if bits == MINUS_INFINITY { set_logit(token, -1e34); }
    if CAPPED { set_logit(token, soft_cap(vec4f(logit_of(token)), given.cap).x); }
  }
  apply_edits(first, end);

  var likeliest = first;
  for (var token = first + 1u; token < end; token++) {
    if logit_of(token) > logit_of(likeliest) { likeliest = token; }
  }
  let top = logit_of(likeliest);
  var weight = 0.0;
  var best = vec2f(LOWEST.x, f32(likeliest));
  for (var token = first; token < end && draw.rate > 0.0; token++) {
    weight += exp2(log_weight(logit_of(token), top));
    let score = score_of(token, top);
    if score > best.x { best = vec2f(score, f32(token)); }
  }
  chunks_set(chunks_row(0u, 0u, index.z), index.w,
             vec4f(select(NOT_FINITE, top, finite), weight, f32(likeliest), best.y));
}
