-- Twin of fixed_window.go. s[1] is the start of the window, s[2] the units taken in it.

local function advance(s, _, window)
  if now >= s[1] + window then
    s[1], s[2] = now - now % window, 0
  end
  return s[2], false
end

local function take(s, _, _, units)
  s[2] = s[2] + units
  return max(now, s[1])
end

local function refund(s, _, _, stamp, units)
  if stamp >= s[1] then
    s[2] = max(0, s[2] - units)
  end
end

local function wait(s, _, window, level)
  if s[2] <= level then
    return 0
  end
  return s[1] + window - now
end

return advance, take, refund, wait
