// A team has four columns of a task's state, and its threads take turns at the quads of rows.

var<private> state: array<mat4x4f, QUADS>;  // a matrix's columns are rows of the state

fn own_quad(index: u32) -> u32 { return index * TEAM + thread % TEAM; }

fn record_part(record: u32, first: u32, index: u32) -> vec4f {
  return select(vec4f(), records_quad(record, first + own_quad(index)), own_quad(index) < given.key_quads);
}

fn times_state(record: u32, first: u32) -> vec4f {
  var sum = vec4f();
  for (var index = 0u; index < QUADS; index++) {
    sum += state[index] * record_part(record, first, index);
  }
  return team_sum(sum);
}

fn update(index: u32, kept: f32, key: vec4f, change: vec4f) {
  let old = state[index] * kept;
  state[index] = mat4x4f(fma(key.xxxx, change, old[0]), fma(key.yyyy, change, old[1]),
                         fma(key.zzzz, change, old[2]), fma(key.wwww, change, old[3]));
}

fn run(group: u32) {
  let blocks = (given.v_size + 15u) / 16u;
  let number = group / blocks / given.heads;
  let head = group / blocks % given.heads;
  let job = read_job(number);
  let columns = group % blocks * 4u + thread / TEAM;
  let entry_quads = given.key_quads + 4u * blocks + 1u;
  let log = logs_row(job.log, head, 0u);

  for (var own = 0u; own < 4u * QUADS; own++) {
    let row = 4u * own_quad(own / 4u) + own % 4u;
    var values = vec4f();
    if job.from_state != ABSENT && row < given.key_size {
      values = states_quad(states_row(job.from_state, head, row), columns);
    }
    state[own / 4u][own % 4u] = values;
  }
  // Tokens of the log and new ones go through the same update, so that they give the same bits.
  for (var place = 0u; place < job.first_place + job.tokens; place++) {
    let is_new = place >= job.first_place;
    let entry = place * entry_quads;
    let record = records_row(number, head, place - job.first_place);
    let token = job.first_token + place - job.first_place;
    let writes_log = is_new && job.log != ABSENT;
    var gates: vec4f;
    var change: vec4f;
    if is_new {
      gates = records_quad(record, 2u * given.key_quads);
      let value = v_quad(v_row(job.batch, head, token), columns);
      change = gates.y * value;
      if !ONLY_ADDS { change = gates.y * (value - gates.x * times_state(record, 0u)); }
    } else {
      gates = logs_quad(log, entry + entry_quads - 1u);
      change = logs_quad(log, entry + given.key_quads + columns);
    }
    for (var index = 0u; index < QUADS && own_quad(index) < given.key_quads; index++) {
      var key: vec4f;
      if is_new { key = record_part(record, 0u, index); }
      else { key = logs_quad(log, entry + own_quad(index)); }
      update(index, gates.x, key, change);
      if writes_log && columns == 0u { logs_set(log, entry + own_quad(index), key); }
    }
    if !is_new { continue; }
    let result = times_state(record, given.key_quads);
    if thread % TEAM == 0u {
      out_set(out_row(job.batch, head, token), columns, result);
      if writes_log { logs_set(log, entry + given.key_quads + columns, change); }
      if writes_log && columns == 0u { logs_set(log, entry + entry_quads - 1u, gates); }
    }
  }
  for (var own = 0u; own < 4u * QUADS && job.to_state != ABSENT; own++) {
    let row = 4u * own_quad(own / 4u) + own % 4u;
    if row < given.key_size {
      states_set(states_row(job.to_state, head, row), columns, state[own / 4u][own % 4u]);
    }
  }
}
