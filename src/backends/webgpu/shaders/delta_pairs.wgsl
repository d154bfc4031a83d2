// A workgroup adds to the record of a token what its update weighs for each later one: 16 quads for
// their updates, and 16 for their outputs. A thread takes four of those.

fn run(group: u32) {
  let task = group / given.longest;
  let job = read_job(task / given.heads);
  let own = group % given.longest;
  if own >= job.tokens || 4u * thread + 3u < own { return; }
  let first = records_row(task / given.heads, task % given.heads, 0u);
  let record = first + own * given.records_strides.z;
  let gates = 2u * given.key_quads;

  var recalled = vec4f();
  var seen = vec4f();
  var kept = 1.0;
  for (var token = own; token < min(4u * thread + 4u, job.tokens); token++) {
    let later = first + token * given.records_strides.z;
    if token > own { kept *= records_quad(later, gates).x; }
    if token < 4u * thread { continue; }
    var dots = vec2f();
    for (var quad = 0u; quad < given.key_quads; quad++) {
      dots += records_quad(record, quad)
              * mat2x4f(records_quad(later, quad), records_quad(later, given.key_quads + quad));
    }
    recalled[token % 4u] = records_quad(later, gates).y * kept * dots.x;
    seen[token % 4u] = kept * dots.y;
  }
  records_set(record, gates + 1u + thread, recalled);
  records_set(record, gates + 17u + thread, seen);
}
