// Merges the states of each row, in the order of their keys, with its sink. Writes the output
// [batch, heads, tokens, size] or else the log-sum-exp, a quad to a thread.

fn run(group: u32) {
  let index = unravel(group * THREADS + thread, given.shape);
  if index.x >= given.shape.x { return; }
  let place = given.origin + index;
  let token = place.x * given.microbatch_queries + place.z;
  var top = LOWEST;
  var total = vec4f();
  var sum = vec4f();
  if SINKS {
    let bits = sinks_gather(sinks_row(0u, 0u, 0u), vec4u(place.y));
    let absent = bits == vec4u(lowest_bits(sinks_TYPE) + 1u);  // minus infinity
    top = select(decode(sinks_TYPE, select(bits, vec4u(), absent)), LOWEST, absent);
    total = softmax_weight(top, top);
  }
  for (var level = 0u; level < given.passes; level++) {
    let query = 6u * (level * given.microbatch_tokens + token);
    for (var state = 0u; state < table[query + 5u]; state++) {
      let row = states_row(0u, table[query + 4u] + state, place.y);
      let totals = states_bits(row, given.states_size / 4u - 1u);
      let own_top = bitcast<vec4f>(totals.xxxx);
      if totals.x == MINUS_INFINITY || own_top.x == LOWEST.x { continue; }
      let highest = max(top, own_top);
      let kept = softmax_weight(top, highest);
      let share = softmax_weight(own_top, highest);
      top = highest;
      total = total * kept + share * select(bitcast<f32>(totals.y), 1.0, NORMALIZED);
      if !LOG_SUM_EXP { sum = sum * kept + states_quad(row, index.w) * share; }
    }
  }
  let row = out_row(index.x, index.y, index.z);
  let empty = total.x == 0.0;
  if LOG_SUM_EXP {
    out_set_bits(row, 0u, select(bitcast<vec4u>(top + log(total)), vec4u(MINUS_INFINITY), empty));
  } else {
    out_set(row, index.w, select(sum * (given.v_scale / total), vec4f(), empty));
  }
}
