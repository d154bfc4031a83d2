// Decodes weights of any format, as weight_layout.hpp lays them out. A strip is four outputs, one
// to a lane; a piece is 16 inputs, which share a scale; a step is four inputs.

/// weight = scale * level + offset
struct Piece {
  codes: u32,  // the first vector of its unit of 32 inputs
  first_step: u32,
  scale: vec4f,
  offset: vec4f,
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

/// `band` is the first vector of the matrix.
fn read_piece(band: u32, strip: u32, number: u32) -> Piece {
  var piece = Piece(band + (strip * given.units + number / 2u) * BITS, number % 2u * 4u,
                    vec4f(1.0), vec4f());
  if HEADER_WORDS == 0u { return piece; }
  let block = strip * given.blocks + number / BLOCK_PIECES;
  var place = 4u * (band + given.headers) + block * HEADER_WORDS;
  if PLAIN {
    piece.scale = bitcast<vec4f>(vectors_load(place / 4u));
  } else if POWER_SCALE {  // halved, since the levels are doubled
    let exponent = header_bytes(place);
    piece.scale = bitcast<vec4f>((max(exponent, vec4u(1u)) - 1u) << vec4u(23u));
  } else {
    piece.scale = header_halves(place);
    if OFFSETS { piece.offset = header_halves(place + 2u); }
  }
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
  var codes = plane(piece.codes, LOW_BITS, step);
  if BITS > LOW_BITS {
    codes |= plane(piece.codes + LOW_BITS, BITS - LOW_BITS, step) << vec4u(LOW_BITS % 32u);
  }
  return mat4x4f(level(byte_of(codes, 0u)), level(byte_of(codes, 1u)), level(byte_of(codes, 2u)),
                 level(byte_of(codes, 3u)));
}

fn read_weights(band: u32, strip: u32, step: u32) -> mat4x4f {
  let piece = read_piece(band, strip, step / 4u);
  let levels = read_levels(piece, step % 4u);
  return mat4x4f(levels[0] * piece.scale + piece.offset, levels[1] * piece.scale + piece.offset,
                 levels[2] * piece.scale + piece.offset, levels[3] * piece.scale + piece.offset);
}
