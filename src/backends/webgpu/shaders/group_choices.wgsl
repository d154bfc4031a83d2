// One workgroup sorts the choices by expert, and cuts each expert's into jobs, for gemm.wgsl.

var<workgroup> counts: array<atomic<u32>, MOST_EXPERTS>;
var<workgroup> next_rows: array<atomic<u32>, MOST_EXPERTS>;

fn expert_of(choice: u32) -> u32 {
  return min(choices_element(choices_row(0u, 0u, choice)), given.experts - 1u);
}

fn set_job(job: u32, expert: u32, first_row: u32, rows: u32) {
  let at = given.choice_count + 3u * job;
  routes_set_element(at, expert);
  routes_set_element(at + 1u, first_row);
  routes_set_element(at + 2u, rows);
}

fn run(group: u32) {
  for (var job = thread; job < given.job_count; job += THREADS) { set_job(job, 0u, 0u, 0u); }
  // The standard zeroes workgroup memory, but wgpu-native does not.
  for (var expert = thread; expert < given.experts; expert += THREADS) {
    atomicStore(&counts[expert], 0u);
  }
  workgroupBarrier();
  for (var choice = thread; choice < given.choice_count; choice += THREADS) {
    atomicAdd(&counts[expert_of(choice)], 1u);
  }
  storageBarrier();
  workgroupBarrier();
  let size = given.job_rows;
  for (var expert = thread; expert < given.experts; expert += THREADS) {
    var first_row = 0u;
    var job = 0u;
    for (var earlier = 0u; earlier < expert; earlier++) {
      let count = atomicLoad(&counts[earlier]);
      first_row += count;
      job += (count + size - 1u) / size;
    }
    atomicStore(&next_rows[expert], first_row);
    let count = atomicLoad(&counts[expert]);
    for (var done = 0u; done < count; done += size) {
      set_job(job + done / size, expert, first_row + done, min(size, count - done));
    }
  }
  workgroupBarrier();
  for (var choice = thread; choice < given.choice_count; choice += THREADS) {
    routes_set_element(atomicAdd(&next_rows[expert_of(choice)], 1u), choice);
  }
}
