-- Twin of Apply in engine/driver.go. driver.lua describes a claim.

local function amend(claim, key, stamp, refund, charge)
  local twin, limit, window = claim[5], claim[9], claim[11]
  local since, expiry = read(claim, key, twin[1])
  local used, must_save = twin[2](claim, limit, window)
  if refund > 0 and used > 0 and stamp >= since then
    twin[4](claim, limit, window, stamp, refund)
    used, must_save = twin[2](claim, limit, window), true
  end
  if used == 0 then
    since = now
  end
  local new_stamp = 0
  charge = min(charge, 4000000000000 - used) -- maxUsed in driver.go
  if charge > 0 then
    new_stamp, used, must_save = twin[3](claim, limit, window, charge), used + charge, true
  end
  if must_save then
    write(claim, key, since, expiry, now + twin[5](claim, limit, window, 0) + claim[16], window)
  end
  return used, new_stamp
end

-- Applies the adjustment at an offset. Returns its verdict, and where it ends.
local function apply(claim, offset)
  local key, _, tally_key, stamp, refund, charge, settled, following = unpack_from('<HHHdddd', input, offset)
  local _, new_stamp = amend(claim, key, stamp, refund, charge)
  local banned_for, started = 0, 0
  if claim[13] > 0 then
    banned_for, started = ban_left(claim, offset + 2, settled > 0 and amend(claim, tally_key, 0, 0, settled) >= claim[10])
  end
  return pack('<BBddddddd', 0, 1, 0, 0, 0, banned_for, new_stamp, 0, started), following
end
