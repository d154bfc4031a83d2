// The state of each tile of a mask, 16 queries by 64 keys. A workgroup is one team, and takes one.

fn run(group: u32) {
  let tile = unravel(group, given.shape);
  var kept = vec4<bool>();
  var changed = vec4<bool>();
  let keys = 64u * tile.w + 4u * (thread % 16u) + FOUR;
  let inside = keys < vec4u(given.mask_size);
  let end = min(16u * tile.z + 16u, given.queries);
  for (var query = 16u * tile.z + thread / 16u; query < end; query += THREADS / 16u) {
    let bits = mask_bits(mask_row(tile.x, tile.y, query), keys.x / 4u);
    let removed = removes(mask_TYPE, bits);
    kept |= inside & !removed;
    changed |= inside & (removed | (bias_of(mask_TYPE, bits) != vec4f()));
  }
  let found = team_max(vec4f(f32(any(kept)), f32(any(changed)), 0.0, 0.0));
  if thread == 0u {
    let state = select(select(TILE_ZERO, TILE_MIXED, found.y > 0.0), TILE_REMOVED, found.x == 0.0);
    tiles_set_element(tiles_row(tile.x, tile.y, tile.z) + tile.w * given.tiles_strides.w, state);
  }
}
