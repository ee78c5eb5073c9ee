-- Twin of engine/ban.go. A claim's terms of bans are in ARGV[4], at claim[13].

-- Returns what is left of the ban whose key's index is at an offset. If none runs
-- and the claim offends, it counts that, and also returns the number of the ban that it starts.
local ban = {0, 0, 0, 0}
local function ban_left(claim, offset, offends)
  local low, high = byte(input, offset, offset + 1)
  local key = low + 256 * high
  if not (offends or values[key]) then
    return 0, 0
  end
  local since, expiry = read(ban, key, false)
  if not offends or ban[1] > now then
    return max(0, ban[1] - now), 0
  end
  local after, memory, lengths, first_length = unpack_from('<ddd', ARGV[4], claim[13])
  if now >= ban[1] + memory then
    ban[2] = 0
  end
  if now >= ban[4] then
    ban[3], ban[4] = 0, now + claim[11]
  end
  local starts = ban[3] + 1 >= after
  ban[3] = ban[3] + 1
  if starts then
    ban[2] = min(ban[2] + 1, 1000000000) -- maxBanNumber
    ban[1] = now + unpack_from('<d', ARGV[4], first_length + 8 * (min(ban[2], lengths) - 1))
    ban[3], ban[4], since = 0, 0, now
  end
  write(ban, key, since, expiry, max(ban[1] + memory, ban[4]), 0)
  return max(0, ban[1] - now), starts and ban[2] or 0
end
