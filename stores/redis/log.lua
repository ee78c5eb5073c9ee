-- Twin of engine/log.go. The newest page of a log follows the cell's words in
-- its own key, so a short log costs no further command. Older pages are fields
-- of a hash under the next key in KEYS, and are read when needed.
--
-- A log is {newest page, entries before that page, first page in the hash,
-- first page still wanted, the hash's name}. A page has 32 entries of 14 bytes.

local function old_page(log, number)
  log.pages = log.pages or {}
  local page = log.pages[number]
  if not page then
    page = redis.pcall('HGET', log[5], format('%d', number))
    if type(page) ~= 'string' or #page ~= 32 * 14 then
      page = string.rep('\0', 32 * 14) -- evicted or overwritten: it reads as long expired
    end
    log.pages[number] = page
  end
  return page
end

local function set_old_page(log, number, page)
  log.pages, log.changed = log.pages or {}, log.changed or {}
  log.pages[number], log.changed[number] = page, true
end

local function log_last(log)
  return log[2] + #log[1] / 14
end

-- Returns the time and the units of an entry, and a third value to be ignored.
local function log_at(log, index)
  local page = index > log[2] and log[1] or old_page(log, floor((index - 1) / 32))
  return unpack_from('<I7I7', page, (index - 1) % 32 * 14 + 1)
end

local function log_set(log, index, time, units)
  local number, offset = floor((index - 1) / 32), (index - 1) % 32 * 14
  local page = index > log[2] and log[1] or old_page(log, number)
  page = page:sub(1, offset) .. pack('<I7I7', time, units) .. page:sub(offset + 15)
  if index > log[2] then
    log[1] = page
  else
    set_old_page(log, number, page)
  end
end

local function log_append(log, time, units)
  if #log[1] == 32 * 14 then
    set_old_page(log, log[2] / 32, log[1])
    log[1], log[2] = '', log[2] + 32
  end
  log[1] = log[1] .. pack('<I7I7', time, units)
end

-- Pages past the end stay in the hash, until they are written again or expire.
local function log_truncate(log, last)
  if last < log[2] then
    local number = floor(last / 32)
    log[1], log[2] = old_page(log, number), number * 32
  end
  log[1] = log[1]:sub(1, (last - log[2]) * 14)
end

local function log_drop(log, before)
  if log[2] > 0 then
    log[4] = min(floor((before - 1) / 32), log[2] / 32)
  end
end

local logs, trims = {}, {}

-- Returns the log that follows a key's words, with the batch's changes so far.
-- It returns nil for positions that no log has, on which searches might never end.
local function log_open(key, value)
  local log = logs[key]
  if not value then
    log = {'', 0, 0, 0, KEYS[key + 1]}
  elseif not log then
    local size = #value - 58
    if size >= 0 and size <= 32 * 14 and size % 14 == 0 then
      local before, first = unpack_from('<I7I7', value, 45)
      if before < 2 ^ 50 and before % 32 == 0 and first * 32 <= before then
        log = {value:sub(59), before, first, first, KEYS[key + 1]}
      end
    end
  end
  logs[key] = log
  return log
end

-- Returns what follows a cell's words. A call deletes 64 old pages at most, so
-- that a long log never stalls the server.
local function log_trailer(log)
  return pack('<I7I7', log[2], max(log[3], min(log[4], log[3] + 64))) .. log[1]
end

-- Saves a key's old pages. extend is true if its expiry is new.
local function log_save(key, value, extend)
  local log = logs[key]
  if log[2] + log[4] == 0 then
    return
  end
  local first, wanted, hash = log[3], log[4], log[5]
  if log.changed then
    for number in pairs(log.changed) do
      if number >= wanted and number * 32 < log[2] then
        local reply = redis.pcall('HSET', hash, format('%d', number), log.pages[number])
        if type(reply) == 'table' then
          if tostring(reply.err):find('WRONGTYPE') then
            call('UNLINK', hash)
          end
          call('HSET', hash, format('%d', number), log.pages[number])
        end
        extend = true
      end
    end
  end
  if extend and log[2] > wanted * 32 or first < wanted then
    local expiry, _, _, kept = unpack_from('<I6I3I7I7', value, 36)
    trims[#trims + 1] = {hash, extend and expiry, first, kept - 1}
  end
end

-- Runs after all other writes, because Redis skips its memory check once a
-- script has changed anything.
local function log_trim()
  for _, trim in ipairs(trims) do
    local hash, expiry, first, last = unpack(trim)
    if expiry then
      call('PEXPIREAT', hash, format('%d', expiry))
    end
    local dead = {}
    for number = first, last do
      dead[#dead + 1] = format('%d', number)
    end
    if dead[1] then
      redis.pcall('HDEL', hash, unpack(dead))
    end
  end
end
