// Rotates queries [1, tokens, heads, size]. The table begins with the position of each token.

fn run(group: u32) {
  let index = unravel(group * THREADS + thread, given.shape);
  if index.x >= given.shape.x { return; }
  let row = source_row(0u, index.y, index.z);
  let paired = pairing(index.w, given.source_size);
  let partners = decode(source_TYPE, source_gather(row, paired.partners));
  let position = vec2u(table[2u * index.y], table[2u * index.y + 1u]);
  out_set(out_row(0u, index.y, index.z), index.w,
          rotate(source_quad(row, index.w), partners, paired, position));
}
