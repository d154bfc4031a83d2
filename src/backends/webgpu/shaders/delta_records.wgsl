// A workgroup makes the record of one token of a task.

/// log(1 + x) for x from 0 to 1, by the series of atanh. The built-in log is coarse near 1.
fn log_of_more(x: f32) -> f32 {
  let ratio = x / (2.0 + x);
  var sum = 0.0;
  for (var power = 15.0; power > 0.0; power -= 2.0) { sum = sum * ratio * ratio + 1.0 / power; }
  return 2.0 * ratio * sum;
}

fn gates_of(job: Job, head: u32, token: u32) -> vec4f {
  var x = log_decay_quad(log_decay_row(job.batch, head, token), 0u).x;
  var strength = beta_quad(beta_row(job.batch, head, token), 0u).x;
  if LOGITS {
    let own = gates_quad(gates_row(0u, head, 0u), 0u);
    let small = decay(-abs(vec4f(x + own.y, strength, 0.0, 0.0)));
    let step = max(x + own.y, 0.0) + log_of_more(small.x);
    x = own.x * step;
    strength = select(select(1.0, small.y, strength < 0.0) / (1.0 + small.y), step, ONLY_ADDS);
  }
  return vec4f(decay(vec4f(x)).x, strength, 0.0, 0.0);
}

fn run(group: u32) {
  let task = group / given.longest;
  let job = read_job(task / given.heads);
  let head = task % given.heads;
  let key_head = select(head / (given.heads / given.key_heads), head % given.key_heads, TILED);
  let token = job.first_token + min(group % given.longest, job.tokens - 1u);
  let key = k_row(job.batch, key_head, token);
  let query = q_row(job.batch, key_head, token);
  let quads = given.key_quads;

  var factors = vec2f(1.0, given.scale);
  if NORMALIZES {
    var squares = vec4f();
    for (var quad = thread; quad < quads; quad += THREADS) {
      squares.x += dot(k_quad(key, quad), k_quad(key, quad));
      squares.y += dot(q_quad(query, quad), q_quad(query, quad));
    }
    factors *= inverseSqrt(team_sum(squares).xy + given.epsilon);
  }
  let record = records_row(task / given.heads, head, group % given.longest);
  for (var quad = thread; quad < quads; quad += THREADS) {
    records_set(record, quad, k_quad(key, quad) * factors.x);
    records_set(record, quads + quad, q_quad(query, quad) * factors.y);
  }
  if thread == 0u { records_set(record, 2u * quads, gates_of(job, head, token)); }
}
