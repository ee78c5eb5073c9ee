-- Twin of engine/driver.go, for a batch. wire.go describes ARGV[1] and the
-- reply. A twin is {logs, advance, take, refund, wait}.

local input, output = ARGV[1], {}

-- Decides the claim at an offset and, through recursion, the rest of its
-- request. The request stands for count identical ones. Returns whether they
-- were admitted, how many of them this verdict is for, and where the next
-- request starts.
local function decide(offset, slot, count, admit, inspect)
  local more, algorithm, reserve, dry_run, key, ban_key, limit, burst, window, cost, ban, following =
    unpack_from('<BBBBHHddddd', input, offset)
  local twin, need = twins[algorithm], (reserve == 1 and cost == 0) and 1 or cost
  local cell, used, must_save, room, banned_for = false, 0, false, false, 0

  if burst > 0 then
    cell = inspect and decode(key, twin[1]) or cells[key] or load(key, twin[1])
    used, must_save = twin[2](cell, limit, window)
    if used == 0 then
      cell[5] = now
    end
    room = need == 0 or need <= burst - used
    if ban > 0 then
      local ban_cell = cells[ban_key] or load(ban_key)
      banned_for = max(0, ban_cell[1] - now)
      if banned_for == 0 and not room and reserve == 0 and not inspect then
        ban_cell[1], banned_for = now + ban, ban
        change(ban_key, ban_cell, now + ban)
      end
    end
  end
  local fits = room and banned_for == 0

  if not fits and dry_run == 0 then
    admit = false
  end
  local fitting = count
  if count > 1 and fits and cost > 0 then
    fitting = min(count, floor((burst - used) / cost))
  end
  if more == 1 then
    admit, fitting, following = decide(following, slot + 1, fitting, admit, inspect)
  end

  local wait, reset, stamp = 0, 0, 0
  if cell then
    if admit and fits and cost > 0 then
      stamp, used, must_save = twin[3](cell, limit, window, cost * fitting), used + cost * fitting, true
    elseif not room and need <= burst then
      wait = twin[5](cell, limit, window, burst - need)
    end
    reset = twin[5](cell, limit, window, 0)
    if must_save and not inspect then
      change(key, cell, now + reset)
    end
  end
  if not admit then
    fitting = count
  end
  output[slot] = pack('<dddddd', fitting, used, wait, reset, banned_for, stamp)
  return admit, fitting, following
end

local function apply(offset, slot)
  local _, algorithm, _, _, key, ban_key, limit, burst, window, _, ban, tally_key, stamp, refund, charge, settled, following =
    unpack_from('<BBBBHHdddddHdddd', input, offset)
  local twin = twins[algorithm]

  local function amend(at, given_back, taken)
    local cell = cells[at] or load(at, twin[1])
    local used, must_save = twin[2](cell, limit, window)
    if given_back > 0 and used > 0 and stamp >= cell[5] then
      twin[4](cell, limit, window, stamp, given_back)
      used, must_save = twin[2](cell, limit, window), true
    end
    if used == 0 then
      cell[5] = now
    end
    local new_stamp = 0
    taken = min(taken, 4000000000000 - used)
    if taken > 0 then
      new_stamp, used, must_save = twin[3](cell, limit, window, taken), used + taken, true
    end
    if must_save then
      change(at, cell, now + twin[5](cell, limit, window, 0))
    end
    return used, new_stamp
  end

  local _, new_stamp = amend(key, refund, charge)
  if settled > 0 and ban > 0 and amend(tally_key, 0, settled) >= burst then
    local ban_cell = cells[ban_key] or load(ban_key)
    if ban_cell[1] <= now then
      ban_cell[1] = now + ban
      change(ban_key, ban_cell, now + ban)
    end
  end
  output[slot] = pack('<dddddd', 1, 0, 0, 0, 0, new_stamp)
  return following
end

local function run()
  local offset, size, slot = 1, #input, 1
  while offset <= size do
    local operation, claims, count, start = unpack_from('<BBH', input, offset)
    if operation == 3 then
      offset, slot = apply(start, slot), slot + 1
    else
      repeat
        local _, done
        _, done, offset = decide(start, slot, count, operation == 0, operation == 2)
        count, slot = count - done, slot + claims
      until count <= 0
    end
  end
end

local function describe(problem)
  return type(problem) == 'table' and problem.err or tostring(problem)
end

-- Redis does not roll back, so all is decided before the first write.
local decided, problem = pcall(run)
if not decided then
  return redis.error_reply('UNDECIDED ' .. describe(problem))
end
local saved, refusal = pcall(save)
if saved then
  return table.concat(output)
end
refusal = describe(refusal)
if refusal:find('READONLY') then
  return redis.error_reply('READONLY the server is a replica')
end
return table.concat(output) .. refusal
