// Calls run(group) for each of a launch's workgroups, which may be too many for one axis.

var<private> thread: u32;

const joined_lanes = 1u;
fn within_subgroup(own: vec4f, largest: bool) -> vec4f { return own; }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u,
        @builtin(local_invocation_index) index: u32) {
  thread = index;
  let group = id.x + id.y * grid.x;
  if group < given.groups { run(group); }
}
