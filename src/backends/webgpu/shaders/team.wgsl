// Sums and maxima over a team of TEAM neighbouring threads: by shuffles as far as a subgroup
// reaches, and then through workgroup memory. All threads of the workgroup call together.

var<workgroup> team_values: array<vec4f, THREADS>;

fn join(a: vec4f, b: vec4f, largest: bool) -> vec4f { return select(a + b, max(a, b), largest); }

fn across_team(own: vec4f, largest: bool) -> vec4f {
  var value = within_subgroup(own, largest);
  if joined_lanes == TEAM { return value; }
  workgroupBarrier();
  team_values[thread] = value;
  workgroupBarrier();
  let first = thread - thread % TEAM;
  value = team_values[first];
  for (var lane = joined_lanes; lane < TEAM; lane += joined_lanes) {
    value = join(value, team_values[first + lane], largest);
  }
  return value;
}

fn team_sum(own: vec4f) -> vec4f { return across_team(own, false); }
fn team_max(own: vec4f) -> vec4f { return across_team(own, true); }
