-- Twin of window_pair.go. s[1] is the start of the current window, s[2] the
-- units taken in it and s[3] those taken in the previous one.

local function roll(s, window)
  if now >= s[1] + 2 * window then
    s[1], s[2], s[3] = now - now % window, 0, 0
  elseif now >= s[1] + window then
    s[1], s[2], s[3] = s[1] + window, 0, s[2]
  end
end

local function take(s, _, _, units)
  s[2] = s[2] + units
  return max(now, s[1])
end

local function refund(s, _, window, stamp, units)
  if stamp >= s[1] then
    s[2] = max(0, s[2] - units)
  elseif stamp >= s[1] - window then
    s[3] = max(0, s[3] - units)
  end
end
