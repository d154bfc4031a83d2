// Moves rows [1, tokens, heads, size], and may normalize, rotate and gate them. A team takes
// one. `places` gives the token of either side, which for a cache is a slot.

var<private> mean: f32;

fn normalized(values: vec4f, features: vec4u, factor: f32) -> vec4f {
  if !NORMALIZES { return values; }
  let gains = bitcast<vec4f>(gain_gather(gain_row(0u, 0u, 0u), features));
  if !CENTERS { return values * factor * gains; }
  let biases = bitcast<vec4f>(bias_gather(bias_row(0u, 0u, 0u), features));
  return (values - mean) * factor * gains + biases;
}

/// As NormGateAdd::Activation.
fn activated(logits: vec4f) -> vec4f {
  if ACTIVATION == 5u { return swish(vec4f(1.0), sign(logits) * sqrt(max(abs(logits), vec4f(1e-6)))); }
  if ACTIVATION == 4u { return logits; }
  if ACTIVATION == 3u { return gelu(logits); }
  return swish(select(vec4f(1.0), logits, ACTIVATION == 2u), logits);
}

fn rotated(row: u32, token: u32, factor: f32, quad: u32) -> vec4f {
  let values = normalized(source_quad(row, quad), 4u * quad + FOUR, factor);
  if !ROTATES { return values; }
  let size = given.rotations_size;
  let paired = pairing(quad, size);
  let partners = decode(source_TYPE, source_gather(row, paired.partners));
  let angles = rotations_row(0u, 0u, token);
  let cosines = bitcast<vec4f>(rotations_gather(angles, paired.pairs));
  let sines = bitcast<vec4f>(rotations_gather(angles, paired.pairs + size / 2u));
  let turned =
      values * cosines + paired.signs * sines * normalized(partners, paired.partners, factor);
  return select(values, turned, 4u * quad + FOUR < vec4u(size));
}

/// The eight quads from `first` on, which share a scale.
fn quantize(row: u32, token: u32, factor: f32, result: u32, first: u32) {
  var values: array<vec4f, 8>;
  var sizes = vec4f(1e-30);
  for (var own = 0u; own < 8u; own++) {
    values[own] = rotated(row, token, factor, first + own);
    sizes = max(sizes, abs(values[own]));
  }
  let scale = greatest(sizes) / 127.0;
  for (var own = 0u; own < 8u; own++) {
    out_set_bits(result, first + own, bitcast<vec4u>(vec4i(round(values[own] / scale))) & vec4u(0xffu));
  }
  out_put(out_scale_at(result, first), vec4u(bitcast<u32>(scale)), 0xffffffffu);
}

fn run(group: u32) {
  let number = group * (THREADS / TEAM) + thread / TEAM;
  let token = min(number / given.heads, given.tokens - 1u);
  let head = number % given.heads;
  let place = places_element(places_row(0u, 0u, token));
  let row = source_row(0u, select(token, place, GATHERS), head);
  let quads = quads_of(given.source_size);

  if CENTERS {
    var sums = vec4f();
    for (var quad = thread % TEAM; quad < quads; quad += TEAM) { sums += source_quad(row, quad); }
    mean = dot(team_sum(sums), vec4f(1.0)) / f32(given.source_size);
  }
  var factor = 1.0;
  if NORMALIZES {
    var squares = vec4f();
    for (var quad = thread % TEAM; quad < quads; quad += TEAM) {
      var values = source_quad(row, quad);
      if CENTERS { values = select(vec4f(), values - mean, 4u * quad + FOUR < vec4u(given.source_size)); }
      squares += values * values;
    }
    let variance = dot(team_sum(squares), vec4f(1.0)) / f32(given.source_size);
    factor = inverseSqrt(variance + given.epsilon);
  }
  if number >= given.tokens * given.heads { return; }

  let result = out_row(0u, select(token, place, SCATTERS), head);
  if out_TYPE == INT8 {
    for (var first = 8u * (thread % TEAM); first < quads; first += 8u * TEAM) {
      quantize(row, token, factor, result, first);
    }
    return;
  }
  for (var quad = thread % TEAM; quad < quads; quad += TEAM) {
    var values = rotated(row, token, factor, quad) * given.factor;
    if ACTIVATION != 0u { values *= activated(gate_quad(gate_row(0u, token, head), quad)); }
    if CLAMPS { values = clamp(values, vec4f(given.least), vec4f(given.most)); }
    if KEEPS { values += given.kept * out_quad(result, quad); }
    out_set(result, quad, values);
  }
}
