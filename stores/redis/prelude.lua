-- What every twin of an algorithm may use, beside the functions of muldiv.lua and log.lua.
-- A local that a function uses costs each call an allocation, so the driver's
-- rare paths use the globals instead.

local floor, min, max = math.floor, math.min, math.max
local call, format, byte, pack, unpack_from = redis.call, string.format, string.byte, struct.pack, struct.unpack

local input, horizon = ARGV[1], 3153600000000000

-- The server's time in microseconds, read once for the whole batch.
local now = ARGV[2] and tonumber(ARGV[2])
if not now then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end
