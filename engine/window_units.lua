-- Twin of FixedWindow's Take and Refund, which calendar windows share. s[1] is
-- the start of the window, s[2] the units taken in it.

local function take(s, _, _, units)
  s[2] = s[2] + units
  return max(now, s[1])
end

local function refund(s, _, _, stamp, units)
  if stamp >= s[1] then
    s[2] = max(0, s[2] - units)
  end
end
