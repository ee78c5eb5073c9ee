-- Twin of calendar_window.go. It follows window_units.lua, and s[3] is the
-- window's end. Lua knows no zones, so the caller sends five
-- starts of windows from around its own time. They are in ARGV[4], at s[15].

local function advance(s, _, window)
  if now >= s[3] then
    local starts, after = {unpack_from('<ddddd', ARGV[4], s[15])}, max(now, s[3] + window / 8 * 7)
    if now < starts[1] or now >= starts[4] then
      error(format('CLOCK %d', now), 0)
    end
    local following = 2
    while following < 5 and starts[following] <= after do
      following = following + 1
    end
    s[1], s[2], s[3] = now, 0, starts[following]
  end
  return s[2], false
end

local function wait(s, _, _, level)
  if s[2] <= level then
    return 0
  end
  return s[3] - now
end

return advance, take, refund, wait
