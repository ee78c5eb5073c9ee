-- Twin of engine/muldiv.go: the quotient and remainder of (a*b + c) / d.
local function muldiv(a, b, c, d)
  local total = a * b + c
  if total < horizon then
    local remainder = total % d
    return (total - remainder) / d, remainder
  end
  local quotient = floor(total / d)
  if quotient > horizon + 16 then
    return horizon, 0
  end
  -- The quotient is a few off at most. Dekker's product gives x*y as a rounded
  -- value and its exact error, which is enough to find the remainder.
  local function product(x, y)
    local xs, ys = x * 134217729, y * 134217729
    local xh, yh = xs - (xs - x), ys - (ys - y)
    local xl, yl, rounded = x - xh, y - yh, x * y
    return rounded, xh * yh - rounded + xh * yl + xl * yh + xl * yl
  end
  local wanted, wanted_error = product(a, b)
  local got, got_error = product(quotient, d)
  local rest = (wanted - got) + (wanted_error - got_error) + c
  local remainder = rest % d
  quotient = quotient + (rest - remainder) / d
  if quotient >= horizon then
    return horizon, 0
  end
  return quotient, remainder
end
