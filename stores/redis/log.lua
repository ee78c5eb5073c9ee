-- Twin of engine/log.go. The newest page of a log follows the cell's words in
-- its own key, so a short log costs no further command. Older pages are fields
-- of a hash under the next key in KEYS, and are read when needed.
--
-- A cell's log is s[7], the newest page; s[8], the number of entries before
-- it; s[9], the first page in the hash; s[10], the first page still wanted;
-- and s[11], the hash's name.

local function old_page(s, number)
  s.pages = s.pages or {}
  local page = s.pages[number]
  if not page then
    page = redis.pcall('HGET', s[11], string.format('%d', number))
    if type(page) ~= 'string' or #page ~= 32 * 14 then
      page = string.rep('\0', 32 * 14) -- evicted or overwritten: it reads as long expired
    end
    s.pages[number] = page
  end
  return page
end

local function set_old_page(s, number, page)
  s.pages, s.changed = s.pages or {}, s.changed or {}
  s.pages[number], s.changed[number] = page, true
end

local function log_last(s)
  return s[8] + #s[7] / 14
end

-- Returns the time and the units of an entry.
local function log_at(s, index)
  local page = index > s[8] and s[7] or old_page(s, floor((index - 1) / 32))
  local time, units = unpack_from('<I7I7', page, (index - 1) % 32 * 14 + 1)
  return time, units
end

local function log_set(s, index, time, units)
  local number, offset = floor((index - 1) / 32), (index - 1) % 32 * 14
  local page = index > s[8] and s[7] or old_page(s, number)
  page = page:sub(1, offset) .. pack('<I7I7', time, units) .. page:sub(offset + 15)
  if index > s[8] then
    s[7] = page
  else
    set_old_page(s, number, page)
  end
end

local function log_append(s, time, units)
  if #s[7] == 32 * 14 then
    set_old_page(s, s[8] / 32, s[7])
    s[7], s[8] = '', s[8] + 32
  end
  s[7] = s[7] .. pack('<I7I7', time, units)
end

local function log_drop(s, before)
  s[10] = min(floor((before - 1) / 32), s[8] / 32)
end

-- Makes a cell with a log, from the words and what follows them in the key.
function log_open(a, b, c, d, since, stored, offset, hash)
  local before, first, page = 0, 0, ''
  if stored and #stored >= offset + 13 then
    before, first = unpack_from('<I7I7', stored, offset)
    page = stored:sub(offset + 14)
  end
  return {a, b, c, d, since, false, page, before, first, first, hash}
end

-- Saves the old pages, and returns what goes after the cell's words. It
-- deletes last, because Redis skips its memory check after a deletion, and only
-- a few pages at a time, so that a long log never stalls the server.
function log_close(s, write, expiry)
  local hash, first, wanted = s[11], s[9], s[10]
  if s.changed then
    for number in pairs(s.changed) do
      if number >= wanted then
        write('HSET', hash, string.format('%d', number), s.pages[number])
      end
    end
  end
  local trim
  if s[8] > first * 32 then
    local dead = {}
    while first < wanted and #dead < 64 do
      dead[#dead + 1], first = string.format('%d', first), first + 1
    end
    trim = function()
      if s[8] > wanted * 32 then
        call('PEXPIREAT', hash, expiry)
      end
      if dead[1] then
        redis.pcall('HDEL', hash, unpack(dead))
      end
    end
  end
  return pack('<I7I7', s[8], first) .. s[7], trim
end
