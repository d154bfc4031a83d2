// As DeltaJob; see gpu/delta_rounds.hpp. A task is one head of a job.

struct Job {
  batch: u32,
  first_token: u32,
  tokens: u32,
  first_place: u32,
  from_state: u32,
  to_state: u32,
  log: u32,
}

fn read_job(number: u32) -> Job {
  let at = 8u * number;
  return Job(table[at + 1u], table[at + 2u], table[at + 3u], table[at + 4u], table[at + 5u],
             table[at + 6u], table[at + 7u]);
}
