// Decodes weights of any format, as weight_layout.hpp lays them out. A strip is four outputs, one
// to a lane; a piece is 16 inputs, which share a scale; a step is four inputs.

/// weight = scale * level + offset
struct Piece {
  codes: u32,  // the first vector of its unit of 32 inputs
  first_step: u32,
  scale: vec4f,
  offset: vec4f,
  // With a grid, a vector for the piece of each of these.
  high_bits: vec4u,
  signs: vec4u,
}

/// Scales may be subnormal, which unpack2x16float is free to flush.
fn header_halves(place: u32) -> vec4f {
  let words = vec2u(words_element(place), words_element(place + 1u));
  let bits = spread(16u, words.xyxy);
  let small = vec4f(bits & vec4u(0x3ffu)) * 0x1p-24f;
  return select(from_halves(words), select(small, -small, bits > vec4u(0x7fffu)),
                (bits & vec4u(0x7c00u)) == vec4u());
}

fn header_bytes(place: u32) -> vec4u { return spread(8u, vec4u(words_element(place))); }

/// What every output has at this vector, which may lie across two of the buffer's.
fn header_vector(place: u32, vector: u32) -> vec4u {
  let first = place + 4u * vector;
  return vec4u(words_element(first), words_element(first + 1u), words_element(first + 2u),
               words_element(first + 3u));
}

// As Grid::Signs.
const OF_SEVEN_WEIGHTS = 1u;
const OF_POINTS = 2u;
const OF_GROUPS = 3u;

/// See backends/cpu/gemm/grid_layout.hpp. `place` is that of the block's high bits.
fn with_grid_header(given_piece: Piece, place: u32, number: u32) -> Piece {
  var piece = given_piece;
  let unit = number / 2u;
  let index_vectors = select(1u, 2u, POINT_WEIGHTS == 4u);
  let vector = number % index_vectors;
  for (var bit = 0u; bit < HIGH_BITS; bit++) {
    let bits = header_vector(place, bit * index_vectors + vector) >> vec4u(unit);
    piece.high_bits |= (bits & vec4u(0x01010101u)) << vec4u(bit);
  }

  var multiple = vec4u();
  if SIGNS < OF_POINTS { piece.signs = vectors_load(piece.codes + index_vectors); }
  if SIGNS == OF_SEVEN_WEIGHTS {
    multiple = piece.signs ^ (piece.signs << vec4u(16u));
    multiple ^= multiple << vec4u(8u);
    multiple = (multiple ^ (multiple << vec4u(4u))) >> vec4u(28u);
    piece.signs ^= multiple << vec4u(28u);
  }
  let hidden = u32(SIGNS == OF_SEVEN_WEIGHTS);
  let group = select(0u, number % 2u, GROUPS == 16u);
  let multiples = HIGH_BITS * index_vectors;
  if GROUPS > 1u && group >= hidden {
    multiple = (header_vector(place, multiples + group - hidden) >> vec4u(4u * unit)) & vec4u(15u);
  }
  if SIGNS == OF_POINTS {
    let four = header_vector(place, multiples + GROUPS / 8u) >> vec4u(4u * unit);
    piece.signs = (four & vec4u(15u)) * 0x11111111u;
  } else if SIGNS == OF_GROUPS {
    piece.signs = select(vec4u(), vec4u(0xffffffffu), multiple > vec4u(7u));
    multiple &= vec4u(7u);
  }
  piece.scale *= given.grid_step * vec4f(2u * multiple + 1u);
  return piece;
}

/// `band` is the first vector of the matrix.
fn read_piece(band: u32, strip: u32, number: u32) -> Piece {
  var piece = Piece(band + (strip * given.units + number / 2u) * BITS, number % 2u * 4u,
                    vec4f(1.0), vec4f(), vec4u(), vec4u());
  if HEADER_WORDS == 0u { return piece; }
  let block = strip * given.blocks + number / BLOCK_PIECES;
  var place = 4u * (band + given.headers) + block * HEADER_WORDS;
  if PLAIN {
    piece.scale = bitcast<vec4f>(vectors_load(place / 4u));
  } else if FLOAT8_SCALES {  // halved, since the levels are doubled
    let bits = header_bytes(place + number % BLOCK_PIECES);
    let normal = bitcast<vec4f>((bits + (119u << 3u)) << vec4u(20u));
    piece.scale = select(normal, vec4f(bits) * 0x1p-10f, bits < vec4u(8u));
    return piece;
  } else if POWER_SCALE {  // likewise
    let exponent = header_bytes(place);
    piece.scale = bitcast<vec4f>((max(exponent, vec4u(1u)) - 1u) << vec4u(23u));
  } else {
    piece.scale = header_halves(place);
    if OFFSETS { piece.offset = header_halves(place + 2u); }
  }
  if POINT_WEIGHTS > 0u { return with_grid_header(piece, place + 2u, number % 16u); }
  if GROUPS == 1u { return piece; }
  place += select(2u, 4u, OFFSETS) + number % BLOCK_PIECES * GROUPS / BLOCK_PIECES;
  let multiples = header_bytes(place);
  if SHARED_MULTIPLES {
    piece.scale *= vec4f(multiples & vec4u(15u));
    piece.offset *= vec4f(multiples >> vec4u(4u));
  } else if OFFSETS {
    piece.scale *= vec4f(multiples);
    piece.offset *= vec4f(header_bytes(place + GROUPS));
  } else {
    piece.scale *= vec4f(multiples) - 128.0;
  }
  return piece;
}

/// `width` bits of a step's four codes, one in each byte.
fn plane(first: u32, width: u32, step: u32) -> vec4u {
  let bits = vectors_load(first + step * width / 8u) >> vec4u(step * width % 8u);
  return bits & vec4u(0x01010101u * ((1u << width) - 1u));
}

fn byte_of(words: vec4u, index: u32) -> vec4u {
  return (words >> vec4u(8u * index)) & vec4u(0xffu);
}

/// The codes of a step of the piece's unit, with their signs.
fn grid_codes(piece: Piece, step: u32) -> vec4u {
  let point = select(step / 2u, step, POINT_WEIGHTS == 4u);
  let low = vectors_load(piece.codes + point / 4u);
  let at = given.grid + byte_of(low, point % 4u) + 256u * byte_of(piece.high_bits, point % 4u);
  let points =
      vec4u(words_element(at.x), words_element(at.y), words_element(at.z), words_element(at.w));
  let codes = points >> vec4u(select(step % 2u * 4u, 0u, POINT_WEIGHTS == 4u));
  let signs = piece.signs >> vec4u(step % 2u * 4u + step / 2u);
  return (codes & vec4u(0x07070707u)) | ((signs & vec4u(0x01010101u)) << vec4u(3u));
}

fn block_codes(piece: Piece, step: u32) -> vec4u {
  if POINT_WEIGHTS > 0u { return grid_codes(piece, step); }
  let low = plane(piece.codes, LOW_BITS, step);
  if BITS == LOW_BITS { return low; }
  return low | (plane(piece.codes + LOW_BITS, BITS - LOW_BITS, step) << vec4u(LOW_BITS % 32u));
}

fn level(codes: vec4u) -> vec4f {
  if PLAIN { return decode(DTYPE, codes); }
  if BITS == 8u { return vec4f(codes ^ vec4u(128u)) - 128.0; }
  if !TABLED { return vec4f(codes) - f32(ZERO); }
  let odd = (codes & vec4u(4u)) != vec4u();
  let words = select(select(given.levels.xxxx, given.levels.yyyy, odd),
                     select(given.levels.zzzz, given.levels.wwww, odd), codes >= vec4u(8u));
  return vec4f((words >> (8u * (codes % 4u))) & vec4u(0xffu)) - 128.0;
}

/// A column for each input of step 0 to 3 of the piece.
fn read_levels(piece: Piece, own_step: u32) -> mat4x4f {
  let step = piece.first_step + own_step;
  if BITS == 32u {
    let first = piece.codes + 4u * step;
    return mat4x4f(level(vectors_load(first)), level(vectors_load(first + 1u)),
                   level(vectors_load(first + 2u)), level(vectors_load(first + 3u)));
  }
  if BITS == 16u {
    let first = vectors_load(piece.codes + 2u * step);
    let second = vectors_load(piece.codes + 2u * step + 1u);
    return mat4x4f(level(first & vec4u(0xffffu)), level(first >> vec4u(16u)),
                   level(second & vec4u(0xffffu)), level(second >> vec4u(16u)));
  }
  let codes = block_codes(piece, step);
  return mat4x4f(level(byte_of(codes, 0u)), level(byte_of(codes, 1u)), level(byte_of(codes, 2u)),
                 level(byte_of(codes, 3u)));
}

/// What a band's sums are to be multiplied by.
fn read_factor(band: u32) -> vec4f { return bitcast<vec4f>(vectors_load(band + given.headers - 1u)); }

fn read_weights(band: u32, strip: u32, step: u32) -> mat4x4f {
  let piece = read_piece(band, strip, step / 4u);
  let levels = read_levels(piece, step % 4u);
  return mat4x4f(levels[0] * piece.scale + piece.offset, levels[1] * piece.scale + piece.offset,
                 levels[2] * piece.scale + piece.offset, levels[3] * piece.scale + piece.offset);
}
