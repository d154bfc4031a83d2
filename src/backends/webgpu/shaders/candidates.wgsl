// One token of an indexer, as in gpu/item.hpp.

struct Candidates {
  begin: u32,  // keys
  end: u32,
  first_page: u32,
  slot_shift: u32,
  batch: u32,
  query: u32,
}

fn read_candidates(token: u32) -> Candidates {
  let at = given.tokens + 6u * token;
  return Candidates(table[at], table[at + 1u], table[at + 2u], table[at + 3u], table[at + 4u],
                    table[at + 5u]);
}
