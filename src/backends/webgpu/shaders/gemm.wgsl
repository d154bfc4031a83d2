// out = x W, for x [1, members, rows, inputs]. Each member, a head or an expert, has its own
// weights: the table gives the first vector of each. A workgroup takes a job of up to ROWS rows
// and STRIPS strips. tiled_gemm.wgsl or gemv.wgsl supplies multiply().

// As Epilogue.
const STORE = 0u;
const ADD = 1u;
const SILU = 2u;
const GELU = 3u;
const EXACT_GELU = 4u;
const CLAMPED_SILU = 5u;
const MULTIPLY = 6u;
const MULTIPLY_CLAMPED = 7u;

struct Job {
  member: u32,
  first_row: u32,
  rows: u32,
}

/// If routed, rows are choices of experts, and `routes` has them in order, and then the jobs.
fn read_job(number: u32) -> Job {
  if ROUTED {
    let at = given.jobs + 3u * number;
    return Job(routes_element(at) - given.first_member, routes_element(at + 1u),
               routes_element(at + 2u));
  }
  let blocks = (given.rows + ROWS - 1u) / ROWS;
  let first = number % blocks * ROWS;
  return Job(number / blocks, first, min(ROWS, given.rows - first));
}

/// Rows past the job's last repeat it.
fn input_row(job: Job, place: u32) -> u32 {
  let row = job.first_row + min(place, job.rows - 1u);
  if ROUTED { return x_row(0u, 0u, routes_element(row) / given.choices_per_input); }
  return x_row(0u, job.member, row);
}

fn finish(job: Job, place: u32, strip: u32, sums: vec4f) {
  if place >= job.rows || 4u * strip >= given.out_size { return; }
  var row = out_row(0u, job.member, job.first_row + place);
  if ROUTED { row = out_row(0u, 0u, routes_element(job.first_row + place)); }
  let band = table[job.member];
  var x = sums * read_factor(band) + bitcast<vec4f>(vectors_load(band + given.biases + strip));
  let limit = vec4f(given.limit);
  let epilogue = given.epilogue;
  if epilogue == ADD {
    x += out_quad(row, strip);
  } else if epilogue >= MULTIPLY {
    x = out_quad(row, strip) * select(clamp(x, -limit, limit) + given.shift, x, epilogue == MULTIPLY);
  } else if epilogue == EXACT_GELU {
    x = exact_gelu(x);
  } else if epilogue != STORE {
    if epilogue == CLAMPED_SILU { x = min(x, limit); }
    if epilogue == GELU { x = gelu(x); } else { x = swish(x, x * given.slope); }
  }
  out_set(row, strip, x);
}

fn run(group: u32) {
  // Neighbours share their weights, which the cache then holds for both.
  let job = read_job(group % given.job_count);
  if job.member >= given.members || job.rows == 0u { return; }
  multiply(job, table[job.member], group / given.job_count * STRIPS);
}
