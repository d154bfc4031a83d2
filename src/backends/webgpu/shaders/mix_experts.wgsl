// out += the weighted results of each token's choices, a quad to a thread.

fn run(group: u32) {
  let index = unravel(group * THREADS + thread, given.shape);
  if index.x >= given.shape.x { return; }
  let row = out_row(0u, 0u, index.z);
  var sum = out_quad(row, index.w);
  for (var choice = index.z * given.chosen; choice < (index.z + 1u) * given.chosen; choice++) {
    let weight = bitcast<f32>(choices_element(choices_row(0u, 0u, choice) + 1u));
    sum += weight * results_quad(results_row(0u, 0u, choice), index.w);
  }
  out_set(row, index.w, sum);
}
