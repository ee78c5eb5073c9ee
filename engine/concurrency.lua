-- Twin of concurrency.go. It follows window_pair.lua.

local function advance(s, _, window)
  roll(s, window)
  return s[2] + s[3], false
end

local function wait(s, _, window, level)
  if s[2] + s[3] <= level then
    return 0
  elseif s[2] <= level then
    return s[1] + window - now
  end
  return s[1] + 2 * window - now
end

return advance, take, refund, wait
