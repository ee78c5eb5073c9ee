-- Returns what is left of the ban whose key's index is at an offset. If none
-- runs, it starts one of a given length.
local ban_cell = {0, 0, 0, 0}
local function ban_left(offset, length)
  local low, high = byte(input, offset, offset + 1)
  local key = low + 256 * high
  if not (length or values[key]) then
    return 0
  end
  local since, expiry = read(ban_cell, key, false)
  if length and ban_cell[1] <= now then
    ban_cell[1] = now + length
    write(ban_cell, key, since, expiry, now + length, 0)
  end
  return max(0, ban_cell[1] - now)
end
