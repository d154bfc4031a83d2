// The online-softmax loop: a workgroup takes ROWS rows of one KV head over some tiles of 64 keys,
// and leaves their states. A thread holds four rows: their scores for OWN_KEYS keys, and their sums
// for one quad in each strip of 64 value features. Its team of 16 holds the whole of those rows.
//
// tiled_attention.wgsl or direct_attention.wgsl supplies the two GEMMs.

const TILE = 64u;

/// As in gpu/item.hpp.
struct Item {
  begin: u32,  // keys, or places in the list of its one query
  end: u32,
  shared_begin: u32,  // keys that every row sees
  shared_end: u32,
  first_page: u32,
  slot_shift: u32,
  kv_head: u32,
  first_row: u32,
  rows: u32,
  first_token: u32,
  batch: u32,
  first_query: u32,
  first_state: u32,
  resumes: u32,
}

/// Of four rows.
struct Rows {
  tokens: vec4u,
  heads: vec4u,
}

var<workgroup> key_rows: array<u32, TILE>;
var<workgroup> rope_rows: array<u32, TILE>;
var<workgroup> value_rows: array<u32, TILE>;
var<workgroup> skipped: array<bool, TILE>;  // the key is in another segment, or listed but unseen
var<workgroup> listed_keys: array<u32, TILE>;
var<workgroup> surveys: array<vec2u, 64>;  // of each tile: rows that see it, and mixed ones

var<private> sums: array<mat4x4f, STRIPS>;  // a column for each row

/// Moving the strips along lets a loop work on each in turn while all stay in registers.
fn next_strip(done: mat4x4f) {
  for (var strip = 1u; strip < STRIPS; strip++) { sums[strip - 1u] = sums[strip]; }
  sums[STRIPS - 1u] = done;
}

fn read_item(group: u32) -> Item {
  let at = given.items + 14u * group;
  return Item(table[at], table[at + 1u], table[at + 2u], table[at + 3u], table[at + 4u],
              table[at + 5u], table[at + 6u], table[at + 7u], table[at + 8u], table[at + 9u],
              table[at + 10u], table[at + 11u], table[at + 12u], table[at + 13u]);
}

/// Tokens count from the request's first. Rows past the last repeat it.
fn rows_at(item: Item, places: vec4u) -> Rows {
  let rows = item.first_row + min(places, vec4u(item.rows - 1u));
  return Rows(rows / given.group_size, item.kv_head * given.group_size + rows % given.group_size);
}

/// A field of each row's Query, as in gpu/item.hpp.
fn query_field(item: Item, rows: Rows, field: u32) -> vec4u {
  return table_words(given.queries + 6u * (item.first_token + rows.tokens) + field);
}

fn query_rows(item: Item, rows: Rows) -> vec4u {
  return given.q_first + (item.first_token + rows.tokens) * given.q_strides.y
         + rows.heads * given.q_strides.z;
}

fn page_and_slot(item: Item, key: u32) -> vec2u {
  let place = key + item.slot_shift;
  return vec2u(table[item.first_page + place / given.page_size], place % given.page_size)
         - given.segment_origin.xz;
}

/// A key that is not the item's stands in for one that is, so no load needs a check and none reads
/// past a request's length.
fn locate(item: Item, origin: u32) {
  var key = clamp(origin + thread, item.begin, item.end - 1u);
  var skips = false;
  if LISTED {
    let query = item.first_query + item.first_row / given.group_size;
    key = guide_element(guide_row(item.batch, item.kv_head, query) + key * given.guide_strides.w);
    skips = key < item.shared_begin || key >= item.shared_end;
    key = select(key, item.shared_begin, skips);
    listed_keys[thread] = key;
  }
  var place = page_and_slot(item, key);
  if SEGMENTS && any(place >= given.segment_shape.xz) {
    skips = true;
    place = page_and_slot(item, select(item.begin, item.shared_begin, LISTED));
  }
  if SEGMENTS || LISTED { skipped[thread] = skips; }
  let head = item.kv_head - given.segment_origin.y;
  key_rows[thread] = k_row(place.x, head, place.y);
  value_rows[thread] = v_row(place.x, head, place.y);
  if ROPE { rope_rows[thread] = rope_row(place.x, head, place.y); }
}

fn position_of(origin: u32, key: u32) -> u32 {
  if LISTED { return listed_keys[key]; }
  return origin + key;
}

/// The quads of a key's rotary part follow those of its plain one.
fn key_quad(origin: u32, key: u32, quad: u32) -> vec4f {
  if !ROPE || quad < given.plain_quads { return k_quad(key_rows[key], quad); }
  let own = rope_quad(rope_rows[key], quad - given.plain_quads);
  if !ROTATES { return own; }
  let paired = pairing(quad - given.plain_quads, given.rope_size);
  let partners = decode(rope_TYPE, rope_gather(rope_rows[key], paired.partners));
  return rotate(own, partners, paired, vec2u(position_of(origin, key), 0u));
}

fn survey(item: Item, tile: u32) -> vec2u {
  var found = vec2u();
  for (var place = 0u; place < item.rows && tile * TILE < item.end; place++) {
    let rows = rows_at(item, vec4u(place));
    let query = given.microbatch_query + item.first_query + rows.tokens.x;
    let row = guide_row(item.batch, rows.heads.x, query / 16u - given.microbatch_query / 16u);
    let state = guide_element(row + tile * given.guide_strides.w);
    found |= vec2u(u32(state != TILE_REMOVED), u32(state == TILE_MIXED)) << vec2u(place);
  }
  return found;
}

fn has_bits(bits: u32, places: vec4u) -> vec4<bool> {
  return ((vec4u(bits) >> places) & vec4u(1u)) != vec4u();
}

fn run(group: u32) {
  let item = read_item(group);
  let lane = thread % TEAM;
  let places = first_own_row() + FOUR;
  let rows = rows_at(item, places);
  var seen_begin = vec4u(item.begin);
  var seen_end = vec4u(item.end);
  if !LISTED {
    seen_begin = max(query_field(item, rows, 0u), seen_begin);
    seen_end = min(query_field(item, rows, 1u), seen_end);
  }
  let states = given.states_first + rows.heads * given.states_strides.z
      + (query_field(item, rows, 4u) + item.first_state + own_state()) * given.states_strides.y;
  let totals_quad = given.states_size / 4u - 1u;  // the top score, and the sum of the weights

  var positions = vec4i();
  var farther = vec4f();
  var slopes = vec4f();
  if ALIBI {
    positions = vec4i(query_field(item, rows, 2u));
    farther = bitcast<vec4f>(query_field(item, rows, 3u));
    slopes = bitcast<vec4f>(q_elements(given.slopes + rows.heads));
  }
  let mask_rows = mask_row(item.batch, 0u, item.first_query) + rows.heads * given.mask_strides.y
                  + rows.tokens * given.mask_strides.z;

  var top = LOWEST;
  var total = vec4f();  // of this thread's keys
  if item.resumes != 0u {
    let before = transpose(read_states(states, totals_quad));
    top = before[0];
    if lane == 0u { total = before[1]; }
    for (var strip = 0u; strip < STRIPS; strip++) {
      next_strip(read_states(states, strip * TEAM + lane));
    }
  }

  let first_tile = item.begin / TILE;
  let end_tile = (item.end + TILE - 1u) / TILE;
  if MASKED && !LISTED && thread < 64u { surveys[thread] = survey(item, first_tile + thread); }
  start_gemms(item, rows);

  for (var tile = first_tile; tile < end_tile; tile++) {
    var surveyed = vec2u(0xffffffffu);
    if MASKED && !LISTED {
      for (; tile < end_tile; tile++) {
        surveyed = workgroupUniformLoad(&surveys[tile - first_tile]);
        if surveyed.x != 0u { break; }
      }
      if tile == end_tile { break; }
    }
    let origin = tile * TILE;
    workgroupBarrier();
    if thread < TILE { locate(item, origin); }
    workgroupBarrier();

    var scores = score(origin);
    let whole = !SEGMENTS && !LISTED && origin >= item.shared_begin && origin + TILE <= item.shared_end;
    var highest = top;
    for (var own = 0u; own < OWN_KEYS; own++) {
      let place = origin + own_key(own);
      let key = position_of(origin, own_key(own));
      var value = scores[0] * given.scale;
      var removed = vec4<bool>();
      if CAPPED { value = soft_cap(value, given.cap); }
      if ALIBI { value -= slopes * (abs(vec4f(positions - i32(key))) + farther); }
      if MASKED {
        removed = !has_bits(surveyed.x, places);
        if surveyed.y != 0u {
          let column = select(min(key, item.end - 1u), key, LISTED);
          let bits = mask_elements(mask_rows + column * given.mask_strides.w);
          let mixed = has_bits(surveyed.y, places);
          removed |= mixed & removes(mask_TYPE, bits);
          value += select(vec4f(), bias_of(mask_TYPE, bits), mixed);
        }
      }
      if !whole { removed |= (vec4u(place) < seen_begin) | (vec4u(place) >= seen_end); }
      if SEGMENTS || LISTED { removed |= vec4<bool>(skipped[own_key(own)]); }
      value = select(value, LOWEST, removed);
      highest = max(highest, value);
      scores = with_next_score(scores, value);
    }
    highest = team_max(highest);
    let kept = softmax_weight(top, highest);
    top = highest;
    total *= kept;
    for (var own = 0u; own < OWN_KEYS; own++) {
      let weight = softmax_weight(scores[0], top);
      total += weight;
      weights[weight_place(own)] = weight;
      scores = with_next_score(scores, weight);
    }
    workgroupBarrier();
    for (var strip = 0u; strip < STRIPS; strip++) {
      let before = sums[0];
      next_strip(add_values(strip, mat4x4f(before[0] * kept.x, before[1] * kept.y,
                                           before[2] * kept.z, before[3] * kept.w)));
    }
  }

  total = team_sum(total);
  storageBarrier();  // after the whole team has read the totals that it resumes from
  let real = places < vec4u(item.rows);
  for (var strip = 0u; strip < STRIPS; strip++) {
    let quad = strip * TEAM + lane;
    write_states(states, quad, sums[0], real & vec4<bool>(quad < totals_quad));
    next_strip(mat4x4f());
  }
  let totals = transpose(mat4x4f(top, total, vec4f(), vec4f()));
  write_states(states, totals_quad, totals, real & vec4<bool>(lane == 0u));
}

fn with_next_score(scores: mat4x4f, done: vec4f) -> mat4x4f {
  if OWN_KEYS == 1u { return mat4x4f(done, vec4f(), vec4f(), vec4f()); }
  return mat4x4f(scores[1], scores[2], scores[3], done);
}

fn read_states(rows: vec4u, quad: u32) -> mat4x4f {
  return mat4x4f(states_quad(rows.x, quad), states_quad(rows.y, quad), states_quad(rows.z, quad),
                 states_quad(rows.w, quad));
}

fn write_states(rows: vec4u, quad: u32, values: mat4x4f, wanted: vec4<bool>) {
  if wanted.x { states_set(rows.x, quad, values[0]); }
  if wanted.y { states_set(rows.y, quad, values[1]); }
  if wanted.z { states_set(rows.z, quad, values[2]); }
  if wanted.w { states_set(rows.w, quad, values[3]); }
}
