// What both passes of sampling share. The table has the rows' Draws, and then their edits: see
// core/draws.hpp. A chunk's summary is its highest logit, its weight beside that, its likeliest
// token, and the token that it draws.

const CHUNK = 64u;
const NOT_FINITE = 0x1.fffffep127f;

struct Draw {
  key: vec2u,
  rate: f32,
  depth: f32,
  top_p: f32,
  top_k: u32,
  edits: vec2u,
}

var<private> draw: Draw;
var<private> row: u32;

fn start_row(number: u32) {
  let first = table_words(8u * number + FOUR);
  let second = table_words(8u * number + 4u + FOUR);
  draw = Draw(first.xy, bitcast<f32>(first.z), bitcast<f32>(first.w), bitcast<f32>(second.x),
              second.y, second.zw);
  row = logits_row(0u, 0u, number);
}

fn logit_of(token: u32) -> f32 { return bitcast<f32>(logits_element(row + token)); }
fn end_of(chunk: u32) -> u32 { return min((chunk + 1u) * CHUNK, given.logits_size); }

/// Bounded, so that it cannot overflow.
fn log_weight(logit: f32, top: f32) -> f32 { return max(logit - top, -120.0 / draw.rate) * draw.rate; }

/// With Gumbel noise. The built-in log is coarse near 1.
fn score_of(token: u32, top: f32) -> f32 {
  var bits = token + draw.key.x;
  bits = (bits ^ (bits >> 16u)) * 0x21f0aaadu + draw.key.y;
  bits = (bits ^ (bits >> 15u)) * 0x735a2d97u;
  let u = min((f32((bits ^ (bits >> 15u)) >> 1u) + 0.5) * 0x1p-31f, 0x1.fffffep-1f);
  let series = u * (1.0 + u * (0.5 + u * (1.0 / 3.0 + u * (0.25 + u * 0.2))));
  return log_weight(logit_of(token), top) - log2(select(-log(1.0 - u), series, u < 0.05));
}
