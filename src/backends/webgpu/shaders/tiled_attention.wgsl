// The GEMMs for many rows. Queries, keys and values pass through workgroup memory SLICE quads at
// a time, so a head of any size fits, and each number that is loaded serves four rows or four keys.

const ROWS = 32u;
const OWN_KEYS = 4u;
const VALUE_KEYS = 4u * SLICE;  // whose strips fill as much memory as a slice of the keys

var<workgroup> query_starts: array<u32, ROWS>;
/// [team][key], and before that the queries as [row][quad].
var<workgroup> weights: array<vec4f, ROWS / 4u * TILE>;
/// Keys as [quad][key], padded to spread over the banks, or values as [key][lane].
var<workgroup> staged: array<Staged, SLICE * (TILE + 1u)>;

fn first_own_row() -> u32 { return thread / TEAM * 4u; }
fn own_key(own: u32) -> u32 { return own * TEAM + thread % TEAM; }
fn own_state() -> u32 { return 0u; }
fn weight_place(own: u32) -> u32 { return thread / TEAM * TILE + own_key(own); }

fn start_gemms(item: Item, rows: Rows) {
  if thread < ROWS { query_starts[thread] = query_rows(item, rows_at(item, vec4u(thread))).x; }
}

/// A column for each key.
fn score(origin: u32) -> mat4x4f {
  var scores = mat4x4f();
  for (var first = 0u; first < given.q_size / 4u; first += SLICE) {
    let quad = thread % SLICE;
    for (var row = thread / SLICE; row < ROWS; row += THREADS / SLICE) {
      weights[row * SLICE + quad] = q_quad(query_starts[row], first + quad);
    }
    for (var key = thread / SLICE; key < TILE; key += THREADS / SLICE) {
      staged[quad * (TILE + 1u) + key] = Staged(key_quad(origin, key, first + quad));
    }
    workgroupBarrier();
    for (var step = 0u; step < SLICE; step++) {
      let row = first_own_row() * SLICE + step;
      let key = step * (TILE + 1u) + thread % TEAM;
      let queries = mat4x4f(weights[row], weights[row + SLICE], weights[row + 2u * SLICE],
                            weights[row + 3u * SLICE]);
      scores += transpose(queries) * mat4x4f(vec4f(staged[key]), vec4f(staged[key + TEAM]),
                                             vec4f(staged[key + 2u * TEAM]),
                                             vec4f(staged[key + 3u * TEAM]));
    }
    workgroupBarrier();
  }
  return scores;
}

fn add_values(strip: u32, before: mat4x4f) -> mat4x4f {
  let lane = thread % TEAM;
  var after = before;
  for (var first = 0u; first < TILE; first += VALUE_KEYS) {
    for (var key = thread / TEAM; key < VALUE_KEYS; key += THREADS / TEAM) {
      staged[key * TEAM + lane] = Staged(v_quad(value_rows[first + key], strip * TEAM + lane));
    }
    workgroupBarrier();
    for (var key = 0u; key < VALUE_KEYS; key++) {
      after += outer(vec4f(staged[key * TEAM + lane]), weights[thread / TEAM * TILE + first + key]);
    }
    workgroupBarrier();
  }
  return after;
}
