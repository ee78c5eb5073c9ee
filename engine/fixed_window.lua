-- Twin of fixed_window.go. It follows window_units.lua.

local function advance(s, _, window)
  if now >= s[1] + window then
    s[1], s[2] = now - now % window, 0
  end
  return s[2], false
end

local function wait(s, _, window, level)
  if s[2] <= level then
    return 0
  end
  return s[1] + window - now
end

return advance, take, refund, wait
