// Chooses the experts of one token. An expert's place among the chosen is the number that beat it,
// the first among equals. `choices` is [1, 1, tokens * chosen, 2]: an expert, and its weight.

var<workgroup> scores: array<f32, MOST_EXPERTS>;
var<workgroup> ranks: array<f32, MOST_EXPERTS>;
var<workgroup> others: array<f32, MOST_EXPERTS>;  // the ranks of the groups, and then the weights
var<workgroup> picks: array<u32, CHOSEN>;

fn beats(rank: f32, number: u32, other_rank: f32, other: u32) -> u32 {
  return u32(rank > other_rank || (rank == other_rank && number < other));
}

fn score_experts(token: u32, count: u32) {
  let row = logits_row(0u, 0u, token);
  var top = LOWEST;
  for (var expert = thread; expert < count; expert += THREADS) {
    scores[expert] = bitcast<f32>(logits_element(row + expert));
    top = max(top, vec4f(scores[expert]));
  }
  top = team_max(top);
  var total = vec4f();
  for (var expert = thread; expert < count; expert += THREADS) {
    total += decay(scores[expert] - top);
  }
  total = team_sum(total);
  for (var expert = thread; expert < count; expert += THREADS) {
    let logit = scores[expert];
    let small = decay(vec4f(-abs(logit))).x;
    let sigmoid = select(1.0, small, logit < 0.0) / (1.0 + small);
    // The built-in logarithm is coarse near 1.
    let ratio = small / (2.0 + small);
    var series = 0.0;
    for (var power = 13.0; power > 0.0; power -= 2.0) { series = series * ratio * ratio + 2.0 / power; }
    let root = sqrt(max(logit, 0.0) + series * ratio);
    scores[expert] = vec3f(decay(logit - top).x / total.x, sigmoid, root)[SCORING];
    ranks[expert] = scores[expert];
    if BIASED { ranks[expert] += bitcast<f32>(bias_element(bias_row(0u, 0u, 0u) + expert)); }
  }
  workgroupBarrier();
}

fn drop_groups(count: u32) {
  let size = count / given.expert_groups;
  for (var group = thread; group < given.expert_groups; group += THREADS) {
    var best = LOWEST.xy;
    for (var expert = group * size; expert < (group + 1u) * size; expert++) {
      best = max(best, vec2f(ranks[expert], min(best.x, ranks[expert])));
    }
    others[group] = select(best.x, best.x + best.y, BIASED && size > 1u);
  }
  workgroupBarrier();
  for (var expert = thread; expert < count; expert += THREADS) {
    let group = expert / size;
    var place = 0u;
    for (var other = 0u; other < given.expert_groups; other++) {
      place += beats(others[other], other, others[group], group);
    }
    if place >= given.kept_groups { ranks[expert] = LOWEST.x; }
  }
  workgroupBarrier();
}

fn run(token: u32) {
  let count = given.logits_size;
  score_experts(token, count);
  if given.kept_groups < given.expert_groups { drop_groups(count); }
  for (var own = thread; own < count; own += THREADS) {
    var place = select(0u, own, FIXED);
    for (var other = 0u; !FIXED && other < count; other++) {
      place += beats(ranks[other], other, ranks[own], own);
    }
    if place < CHOSEN {
      var expert = own;
      if FIXED { expert = listed_element(listed_row(0u, 0u, token) + place); }
      others[place] = scores[expert];
      if SCALED { picks[place] = expert; }
      choices_set_element(choices_row(0u, 0u, token * CHOSEN + place), expert);
    }
  }
  workgroupBarrier();
  var total = 1e-20;
  for (var place = 0u; place < CHOSEN; place++) { total += others[place]; }
  for (var place = thread; place < CHOSEN; place += THREADS) {
    var weight = others[place] * given.scale / select(1.0, total, NORMALIZED);
    if SCALED { weight *= bitcast<f32>(scales_element(scales_row(0u, 0u, 0u) + picks[place])); }
    let choice = choices_row(0u, 0u, token * CHOSEN + place);
    choices_set_element(choice + 1u, bitcast<u32>(weight));
  }
}
