// The weights of the outputs that `tokens` names, for those that lie in this band.

fn run(group: u32) {
  let index = unravel(group * THREADS + thread, given.shape);
  if index.x >= given.shape.x { return; }
  let output = tokens_element(tokens_row(0u, 0u, index.z)) - given.first_output;
  if output >= given.outputs { return; }
  let chosen = vec4f(FOUR == vec4u(output % 4u));
  let weights = read_weights(given.band, output / 4u, index.w);
  out_set(out_row(0u, 0u, index.z), index.w, (chosen * weights) * (given.scale * read_factor(given.band)));
}
