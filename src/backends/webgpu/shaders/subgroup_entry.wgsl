// As entry.wgsl, with threads numbered so that neighbours share a subgroup, whatever its size.

var<private> thread: u32;
var<private> joined_lanes: u32;

fn within_subgroup(own: vec4f, largest: bool) -> vec4f {
  var value = own;
  for (var distance = 1u; distance < joined_lanes; distance *= 2u) {
    value = join(value, subgroupShuffleXor(value, distance), largest);
  }
  return value;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u,
        @builtin(subgroup_id) subgroup: u32, @builtin(subgroup_size) size: u32,
        @builtin(subgroup_invocation_id) lane: u32) {
  thread = subgroup * size + lane;
  joined_lanes = min(size, TEAM);
  let group = id.x + id.y * grid.x;
  if group < given.groups { run(group); }
}
