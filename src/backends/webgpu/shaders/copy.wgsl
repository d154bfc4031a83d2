// out = source, for any strides and types, a quad to a thread. The `softcap` op is one too.

fn run(group: u32) {
  let index = unravel(group * THREADS + thread, given.shape);
  if index.x >= given.shape.x { return; }
  var row = out_row(index.x, index.y, index.z);
  if SCATTERED {  // the table has a page and a slot for each token
    let page = table[2u * index.z];
    if page == ABSENT { return; }
    row = out_row(page, index.y, table[2u * index.z + 1u]);
  }
  var bits = source_bits(source_row(index.x, index.y, index.z), index.w);
  if !VERBATIM {
    var values = decode(source_TYPE, bits) * given.factor;
    if CAPPED { values = soft_cap(values, given.cap); }
    bits = encode(out_TYPE, values);
  }
  out_set_bits(row, index.w, bits);
}
