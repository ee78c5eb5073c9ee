-- Twin of engine/driver.go, for a batch. wire.go describes ARGV[1] and the
-- reply. A twin is {logs, advance, take, refund, wait}.
--
-- A claim is a table with room for a cell's four words, followed by its twin,
-- the request's next claim, and the rest of its terms in the order of wire.go.

local output = {}

-- Decides a claim for the keys at an offset and, through recursion, the rest of
-- its request. The request stands for count identical ones. Returns whether
-- they were admitted, and how many of them this verdict is for.
local function decide(claim, offset, slot, count, admit, inspect)
  local low, high = byte(input, offset, offset + 1)
  local key, twin, following = low + 256 * high, claim[5], claim[6]
  local limit, burst, window, cost, ban, need = claim[9], claim[10], claim[11], claim[12], claim[13], claim[14]
  local used, must_save, room, banned_for, started, since, expiry = 0, false, false, 0, 0

  if burst > 0 then
    since, expiry = read(claim, key, twin[1])
    used, must_save = twin[2](claim, limit, window)
    if used == 0 then
      since = now
    end
    room = need == 0 or need <= burst - used
    if ban > 0 then
      banned_for, started = ban_left(claim, offset + 2, not room and claim[7] == 1 and not inspect)
    end
  end
  local fits = room and banned_for == 0

  if not fits and claim[8] == 0 then -- it is no dry run
    admit = false
  end
  local fitting = count
  if count > 1 and fits and cost > 0 then
    fitting = math.min(count, math.floor((burst - used) / cost))
  end
  if following then
    admit, fitting = decide(following, offset + 4, slot + 1, fitting, admit, inspect)
  end
  if not admit then
    fitting = count
  end

  local wait, reset, steady, stamp = 0, 0, 0, false
  if burst > 0 then
    if admit and fits and cost > 0 then
      stamp, used, must_save = twin[3](claim, limit, window, cost * fitting), used + cost * fitting, true
    elseif not room then
      if need <= burst then
        wait = twin[5](claim, limit, window, burst - need)
      end
      if need > 1 and used > 0 and banned_for == 0 then
        steady = twin[5](claim, limit, window, math.min(used, burst) - 1)
      end
    end
    reset = twin[5](claim, limit, window, 0)
    if must_save and not inspect then
      write(claim, key, since, expiry, now + reset + claim[16], window)
    end
  end
  if stamp then
    output[slot] = pack('<BI7I7I6', fitting, reset, stamp, used)
  else
    output[slot] = pack('<BBddddddd', 0, fitting, used, wait, reset, banned_for, 0, steady, started)
  end
  return admit, fitting
end

local function run(twins)
  local offset, size, slot = 1, #input, 1
  while offset <= size do
    local operation, claims, low, high = byte(input, offset, offset + 3)
    local claim
    for at = offset + 4 + 63 * (claims - 1), offset + 4, -63 do
      local algorithm, starts_ban, dry_run, limit, burst, window, cost, ban, need, calendar, linger = unpack_from('<BBBddddddI4d', input, at)
      claim = {0, 0, 0, 0, twins[algorithm], claim, starts_ban, dry_run, limit, burst, window, cost, ban, need, calendar, linger}
    end
    offset = offset + 4 + 63 * claims
    if operation == 3 then
      output[slot], offset = apply(claim, offset + 1)
      slot = slot + 1
    else
      for _ = 1, low + 256 * high do
        local count = byte(input, offset)
        repeat
          local _, done = decide(claim, offset + 1, slot, count, operation == 0, operation == 2)
          count, slot = count - done, slot + claims
        until count <= 0
        offset = offset + 1 + 4 * claims
      end
    end
  end
end

-- receipts.go describes receipts. One with this call's number means that its
-- sender has given it up.
local receipt = ARGV[3] ~= '' and ARGV[3]
if receipt and values[#KEYS] == receipt then
  return redis.error_reply('UNDECIDED the call came too late')
end

-- Redis does not roll back, so all is decided before the first write.
local decided, result = pcall(run, twins)
local saved = false
if decided then
  saved, result = pcall(save)
end
if saved then
  local reply = table.concat(output)
  if receipt and result then
    redis.call('SET', KEYS[#KEYS], receipt .. reply, 'PX', '30000')
  end
  return reply
end
local problem = type(result) == 'table' and result.err or tostring(result)
if not decided then
  return redis.error_reply('UNDECIDED ' .. problem)
elseif problem:find('READONLY') then
  return redis.error_reply('READONLY the server is a replica')
end
return table.concat(output) .. problem
