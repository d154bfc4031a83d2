// The GEMMs for a few rows, which read keys and values where they lie. Each team takes 16 keys
// of every tile for the same four rows, and leaves a state of its own.

const ROWS = 4u;
const OWN_KEYS = 1u;

var<private> query_starts: vec4u;
var<workgroup> weights: array<vec4f, TILE>;
var<workgroup> partial_scores: array<mat4x4f, THREADS>;

fn first_own_row() -> u32 { return 0u; }
fn own_key(own: u32) -> u32 { return thread; }
fn own_state() -> u32 { return thread / TEAM; }
fn weight_place(own: u32) -> u32 { return thread; }

fn start_gemms(item: Item, rows: Rows) { query_starts = query_rows(item, rows); }

/// Four threads read four keys side by side, and then each sums the parts of one.
fn score(origin: u32) -> mat4x4f {
  let own = thread % 4u;
  let key = thread - own;
  var scores = mat4x4f();
  for (var quad = own; quad < given.q_size / 4u; quad += 4u) {
    let queries = mat4x4f(q_quad(query_starts.x, quad), q_quad(query_starts.y, quad),
                          q_quad(query_starts.z, quad), q_quad(query_starts.w, quad));
    scores += transpose(queries) * mat4x4f(key_quad(origin, key, quad),
                                           key_quad(origin, key + 1u, quad),
                                           key_quad(origin, key + 2u, quad),
                                           key_quad(origin, key + 3u, quad));
  }
  partial_scores[thread] = scores;
  workgroupBarrier();
  let whole = partial_scores[key][own] + partial_scores[key + 1u][own]
              + partial_scores[key + 2u][own] + partial_scores[key + 3u][own];
  return mat4x4f(whole, vec4f(), vec4f(), vec4f());
}

fn add_values(strip: u32, before: mat4x4f) -> mat4x4f {
  let lane = thread % TEAM;
  var after = before;
  for (var step = 0u; step < TEAM; step++) {
    let key = thread - lane + step;
    after += outer(v_quad(value_rows[key], strip * TEAM + lane), weights[key]);
  }
  return after;
}
