// A workgroup for each token finds the least chosen score bit by bit. Each thread then lists a run
// of neighbouring keys.

var<workgroup> counts: array<vec2u, THREADS>;
var<workgroup> block_counts: array<vec2u, THREADS / 16u>;

struct Counts {
  before: vec2u,  // of the threads before this one
  total: vec2u,
}

fn count_across_group(own: vec2u) -> Counts {
  workgroupBarrier();
  counts[thread] = own;
  workgroupBarrier();
  var sums = Counts();
  for (var other = thread - thread % 16u; other < thread; other++) { sums.before += counts[other]; }
  if thread % 16u == 15u { block_counts[thread / 16u] = sums.before + own; }
  workgroupBarrier();
  for (var block = 0u; block < THREADS / 16u; block++) {
    if block < thread / 16u { sums.before += block_counts[block]; }
    sums.total += block_counts[block];
  }
  return sums;
}

fn run(group: u32) {
  let token = read_candidates(group);
  let row = scores_row(0u, 0u, group);
  let size = token.end - token.begin;
  let takes_all = size <= given.count;
  var least = 0u;
  for (var bit = select(0x80000000u, 0u, takes_all); bit != 0u; bit /= 2u) {
    var found = vec4u();
    for (var quad = thread; quad < quads_of(size); quad += THREADS) {
      found += vec4u((scores_bits(row, quad) >= vec4u(least | bit)) & (4u * quad + FOUR < vec4u(size)));
    }
    if count_across_group(vec2u(dot(found, vec4u(1u)))).total.x >= given.count { least |= bit; }
  }

  let share = (size + THREADS - 1u) / THREADS;
  let end = min(share * (thread + 1u), size);
  var own = vec2u();  // better keys, and equal ones
  for (var key = share * thread; key < end; key++) {
    let score = select(scores_element(row + key), 1u, takes_all);
    own += vec2u(u32(score > least), u32(score == least));
  }
  let sums = count_across_group(own);
  let room = given.count - sums.total.x;  // for ties
  var ties = sums.before.y;
  var place = sums.before.x + min(ties, room);

  let list = out_row(token.batch, 0u, token.query);
  for (var key = share * thread; key < end; key++) {
    let score = select(scores_element(row + key), 1u, takes_all);
    ties += u32(score == least);
    if score < least || (score == least && ties > room) { continue; }
    for (var each = 0u; each < given.ratio; each++) {
      out_set_element(list + (place * given.ratio + each) * given.out_strides.w,
                      (token.begin + key) * given.ratio + each);
    }
    place++;
  }
  let listed = min(size, given.count) * given.ratio;
  for (var rest = thread; listed + rest < given.out_size; rest += THREADS) {
    out_set_element(list + (listed + rest) * given.out_strides.w,
                    select(ABSENT, token.end * given.ratio + rest, rest + 1u < given.ratio));
  }
}
