-- Twin of sliding_counter.go. It follows window_pair.lua.

local function advance(s, _, window)
  roll(s, window)
  local overlap = min(window, s[1] + window - now)
  return s[2] + muldiv(s[3], overlap, 0, window), false
end

local function wait(s, _, window, level)
  local finish, fading, room = s[1] + window, s[3], level - s[2]
  if room < 0 then
    finish, fading, room = finish + window, s[2], level
  end
  if fading <= room then
    return 0
  end
  local overlap = muldiv(room, window, window - 1, fading)
  return max(0, finish - overlap - now)
end

return advance, take, refund, wait
