// The indexer's scores, as integers in the same order. A thread takes one key of one token.

fn run(group: u32) {
  let groups = given.scores_size / THREADS;
  let token = read_candidates(group / groups);
  let size = token.end - token.begin;
  let own = group % groups * THREADS + thread;
  if size <= given.count || own >= size { return; }
  let place = token.begin + own + token.slot_shift;
  let key = k_row(table[token.first_page + place / given.page_size], 0u, place % given.page_size);
  var score = 0.0;
  for (var first = 0u; first < given.heads; first += 4u) {
    let heads = min(first + FOUR, vec4u(given.heads - 1u));
    let rows = q_row(token.batch, 0u, token.query) + heads * given.q_strides.y;
    var dots = vec4f();
    for (var quad = 0u; quad < quads_of(given.k_size); quad++) {
      dots += k_quad(key, quad) * mat4x4f(q_quad(rows.x, quad), q_quad(rows.y, quad),
                                          q_quad(rows.z, quad), q_quad(rows.w, quad));
    }
    var gains = vec4f(1.0);
    if WEIGHTED {
      let places = weights_row(token.batch, 0u, token.query) + heads * given.weights_strides.y;
      gains = decode(weights_TYPE, weights_elements(places));
    }
    score += dot(max(dots, vec4f()), select(vec4f(), gains, first + FOUR == heads));
  }
  let bits = select(bitcast<u32>(score), 0u, score == 0.0);  // of either sign
  scores_set_element(scores_row(0u, 0u, group / groups) + own,
                     select(bits | 0x80000000u, ~bits, score < 0.0));
}
