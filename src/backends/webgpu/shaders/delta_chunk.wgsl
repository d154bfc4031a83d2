// A workgroup has 16 columns of a task's state, as four quads, and a thread for each token.

var<workgroup> updates: array<mat4x4f, THREADS>;
var<workgroup> decays: array<f32, THREADS>;

fn first_state(job: Job, head: u32, row: u32, columns: u32) -> mat4x4f {
  if job.from_state == ABSENT { return mat4x4f(); }
  let at = states_row(job.from_state, head, row);
  return mat4x4f(states_quad(at, columns), states_quad(at, columns + 1u),
                 states_quad(at, columns + 2u), states_quad(at, columns + 3u));
}

fn record_at(record: u32, place: u32) -> f32 { return records_quad(record, place / 4u)[place % 4u]; }

fn run(group: u32) {
  let blocks = (given.v_size + 15u) / 16u;
  let number = group / blocks / given.heads;
  let head = group / blocks % given.heads;
  let job = read_job(number);
  let columns = group % blocks * 4u;
  let own = min(thread, job.tokens - 1u);
  let record = records_row(number, head, own);
  let gates = records_quad(record, 2u * given.key_quads);
  decays[thread] = gates.x;
  workgroupBarrier();
  var kept = 1.0;
  for (var token = 0u; token <= own; token++) { kept *= decays[token]; }

  let values = v_row(job.batch, head, job.first_token + own);
  var update = mat4x4f(v_quad(values, columns), v_quad(values, columns + 1u),
                       v_quad(values, columns + 2u), v_quad(values, columns + 3u));
  var result = mat4x4f();
  for (var row = 0u; row < given.key_size; row++) {
    let state = first_state(job, head, row, columns) * kept;
    if !ONLY_ADDS { update -= state * record_at(record, row); }
    result += state * record_at(record, 4u * given.key_quads + row);
  }
  update *= gates.y;

  let factors = 8u * given.key_quads + 4u + own;
  for (var token = 0u; token < job.tokens; token++) {
    if thread == token { updates[token] = update; }
    workgroupBarrier();
    if own >= token {
      let earlier = records_row(number, head, token);
      if !ONLY_ADDS { update -= updates[token] * record_at(earlier, factors); }
      result += updates[token] * record_at(earlier, factors + THREADS);
    }
  }
  for (var quad = 0u; quad < 4u && thread < job.tokens; quad++) {
    out_set(out_row(job.batch, head, job.first_token + own), columns + quad, result[quad]);
  }

  storageBarrier();  // the last state may take the place of the first
  for (var row = thread; row < given.key_size && job.to_state != ABSENT; row += THREADS) {
    var state = first_state(job, head, row, columns);
    for (var token = 0u; token < job.tokens; token++) {
      state = state * decays[token] + updates[token] * record_at(records_row(number, head, token), row);
    }
    for (var quad = 0u; quad < 4u; quad++) {
      states_set(states_row(job.to_state, head, row), columns + quad, state[quad]);
    }
  }
}
