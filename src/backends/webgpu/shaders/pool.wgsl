// As ModelBackend::pool_rows, a quad to a thread.

fn run(group: u32) {
  let index = unravel(group * THREADS + thread, given.shape);
  if index.x >= given.shape.x { return; }
  var top = LOWEST / 2.0;
  var sum = vec4f();
  var total = vec4f();
  for (var tap = 0u; tap + 2u < given.links_size; tap++) {
    let link = links_element(links_row(0u, 0u, index.z) + tap);
    if link == 0u { continue; }
    var gates = vec4f();
    if given.gate_rows != 0u { gates = rows_quad(rows_row(0u, 0u, link / 4u + given.gate_rows), index.w); }
    let highest = max(top, gates);
    let kept = decay(top - highest);
    let weight = decay(gates - highest);
    top = highest;
    sum = sum * kept + weight * rows_quad(rows_row(0u, 0u, link / 4u), index.w);
    total = total * kept + weight;
  }
  out_set(out_row(0u, 0u, index.z), index.w, sum / total);
}
