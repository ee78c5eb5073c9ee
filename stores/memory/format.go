package memory

// A saved store is little-endian: the text of magic, a version (4 bytes), the
// key of the digests (16), records, and a CRC-32C of all that (4). A record is
// a letter and then:
//
//	S  a shard's number (1), for the entries that follow
//	P  a share's number (2) and its policy's fingerprint (16), likewise
//	E  an entry's id (8), share (2), rank (1), expiry (4), four words and since (8 each)
//	L  for the entry that follows: its log's first index and length, and each time and units (8 each)
//	N  for the entry that follows: the length of its ban's name (4), and that
//	T  the lengths of a name and a text (4 each), and both
//
// An entry can come twice, and the later one counts.

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

const (
	magic         = "ratelimit_engine counters\n"
	formatVersion = 1
	headerSize    = len(magic) + 4 + 16
	checksumSize  = 4
)

var (
	errTorn    = errors.New("the file is damaged")
	errForeign = errors.New("the file is not one that this release has saved")

	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	order      = binary.LittleEndian
)

func appendWords(to []byte, words ...int64) []byte {
	for _, word := range words {
		to = order.AppendUint64(to, uint64(word))
	}
	return to
}

// encode writes the entries that outlast a second.
func (s *Store) encode(to io.Writer, second uint32) error {
	checksum := crc32.New(castagnoli)
	e := encoder{to: io.MultiWriter(to, checksum), second: second, shares: &s.shares}
	e.buffer = appendWords(order.AppendUint32([]byte(magic), formatVersion), int64(s.hashKey[0]), int64(s.hashKey[1]))
	for name, text := range s.texts.save() {
		e.buffer = order.AppendUint32(order.AppendUint32(append(e.buffer, 'T'), uint32(len(name))), uint32(len(text)))
		e.buffer = append(append(e.buffer, name...), text...)
	}
	for number := range s.shards {
		e.buffer = append(e.buffer, 'S', byte(number))
		e.addShard(&s.shards[number])
	}
	if e.flush(); e.err != nil {
		return e.err
	}
	_, err := to.Write(order.AppendUint32(nil, checksum.Sum32()))
	return err
}

type encoder struct {
	to     io.Writer
	second uint32
	shares *shares

	copies   []entryCopy
	logs     []engine.LogEntry // of those copies
	buffer   []byte
	policies []engine.Fingerprint // as written, by share
	err      error
}

func (e *encoder) flush() {
	if e.err == nil {
		_, e.err = e.to.Write(e.buffer)
	}
	e.buffer = e.buffer[:0]
}

// entryCopy is all that is saved of an entry.
type entryCopy struct {
	entry
	policy   engine.Fingerprint
	logFirst int64
	log      []engine.LogEntry
	name     string
}

// saveStep is how many entries a save copies before it lets requests have the lock.
const saveStep = 32

func (e *encoder) addShard(s *shard) {
	s.Lock()
	end := s.count
	s.unsaved = 0
	s.Unlock()
	// Entries only ever move to lower positions, so going down misses none.
	for end > 0 {
		end = e.copyEntries(s, end)
		for i := range e.copies {
			e.addEntry(&e.copies[i])
		}
		if len(e.buffer) >= 64<<10 {
			e.flush()
		}
	}
}

// copyEntries copies some of those before a position, and returns where it has stopped.
func (e *encoder) copyEntries(s *shard, end int) (start int) {
	s.Lock()
	defer s.Unlock()
	end = min(end, s.count)
	start, e.copies, e.logs = max(0, end-saveStep), e.copies[:0], e.logs[:0]
	for position := start; position < end; position++ {
		switch at := s.at(position); {
		case at.rank == rankSlots: // they end with this process
		case at.expires <= e.second:
			s.unsaved = max(s.unsaved, at.expires)
		default:
			c := entryCopy{entry: *at, policy: e.shares.get(at.share).fingerprint}
			if at.rank == rankBan {
				c.name = s.names[at.id]
			}
			if at.flags&hasLog != 0 {
				c.logFirst, c.log = s.logs[at.id].log.Entries()
				e.logs = append(e.logs, c.log...)
				c.log = e.logs[len(e.logs)-len(c.log):]
			}
			e.copies = append(e.copies, c)
		}
	}
	return start
}

func (e *encoder) addEntry(c *entryCopy) {
	if missing := int(c.share) + 1 - len(e.policies); missing > 0 {
		e.policies = append(e.policies, make([]engine.Fingerprint, missing)...)
	}
	if c.policy != e.policies[c.share] { // a number can be used again
		e.policies[c.share] = c.policy
		e.buffer = appendWords(order.AppendUint16(append(e.buffer, 'P'), c.share), int64(c.policy.High), int64(c.policy.Low))
	}
	if c.flags&hasLog != 0 {
		e.buffer = appendWords(append(e.buffer, 'L'), c.logFirst, int64(len(c.log)))
		for _, entry := range c.log {
			e.buffer = appendWords(e.buffer, entry.Time, entry.Units)
		}
	}
	if c.name != "" {
		e.buffer = append(order.AppendUint32(append(e.buffer, 'N'), uint32(len(c.name))), c.name...)
	}
	e.buffer = append(order.AppendUint16(appendWords(append(e.buffer, 'E'), int64(c.id)), c.share), byte(c.rank))
	e.buffer = appendWords(order.AppendUint32(e.buffer, c.expires), c.a, c.b, c.c, c.d, c.since)
}

// check returns errForeign for a file that must be left alone, and errTorn for
// one that cannot be trusted.
func check(file *io.SectionReader) error {
	header := make([]byte, headerSize)
	n, err := file.ReadAt(header, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	start := bytes.TrimRight(header[:min(n, len(magic))], "\x00") // a crash can leave zeros
	switch version := order.Uint32(header[len(magic):]); {
	case !bytes.HasPrefix([]byte(magic), start), version > formatVersion:
		return errForeign
	case file.Size() < int64(headerSize+checksumSize):
		return errTorn
	}
	checksum, sum := crc32.New(castagnoli), make([]byte, checksumSize)
	if _, err := io.Copy(checksum, io.NewSectionReader(file, 0, file.Size()-checksumSize)); err != nil {
		return err
	}
	if _, err := file.ReadAt(sum, file.Size()-checksumSize); err != nil {
		return err
	}
	if order.Uint32(sum) != checksum.Sum32() {
		return errTorn
	}
	return nil
}

// decoder reads fields, and zeros after its first error.
type decoder struct {
	*bufio.Reader
	size int64
	err  error
}

// next returns bytes that are valid until the following call.
func (d *decoder) next(size int) []byte {
	field, err := d.Peek(size)
	if err != nil {
		d.err = errTorn
		return make([]byte, size)
	}
	_, _ = d.Discard(size) // they are in the buffer
	return field
}

func (d *decoder) word() int64 { return int64(order.Uint64(d.next(8))) }

// length is for a count of things that must all be in the file.
func (d *decoder) length(count, bytesEach int64) int64 {
	if count < 0 || count > d.size/bytesEach {
		d.err = errTorn
		return 0
	}
	return count
}

// decode fills a store that is empty and not in use, with what outlasts a second.
func (s *Store) decode(file *io.SectionReader, second uint32) error {
	if err := check(file); err != nil {
		return err
	}
	d := decoder{Reader: bufio.NewReaderSize(io.NewSectionReader(file, 0, file.Size()-checksumSize), 256<<10), size: file.Size()}
	d.next(len(magic) + 4)
	s.hashKey = [...]uint64{uint64(d.word()), uint64(d.word())}

	var log *engine.Log
	var banName []byte
	shard, policies := &s.shards[0], map[uint16]engine.Fingerprint{}
	for d.err == nil {
		switch kind, err := d.ReadByte(); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case kind == 'S':
			shard = &s.shards[d.next(1)[0]]
		case kind == 'P':
			number := order.Uint16(d.next(2))
			policies[number] = engine.Fingerprint{High: uint64(d.word()), Low: uint64(d.word())}
		case kind == 'L':
			first, entries := d.word(), make([]engine.LogEntry, d.length(d.word(), 16))
			for i := range entries {
				entries[i] = engine.LogEntry{Time: d.word(), Units: d.word()}
			}
			log = engine.NewLog(first, entries)
		case kind == 'E':
			id, policy := cellID(d.word()), policies[order.Uint16(d.next(2))]
			e := entry{id: id, rank: rank(d.next(1)[0]), expires: order.Uint32(d.next(4))}
			if e.a, e.b, e.c, e.d, e.since = d.word(), d.word(), d.word(), d.word(), d.word(); e.expires > second && d.err == nil {
				shard.restore(&e, policy, log, string(banName))
			}
			log, banName = nil, nil
		case kind == 'N':
			banName = make([]byte, d.length(int64(order.Uint32(d.next(4))), 1))
			_, _ = io.ReadFull(d, banName) // the checksum has shown the file to be whole
		case kind == 'T':
			name := make([]byte, d.length(int64(order.Uint32(d.next(4))), 1))
			text := make([]byte, d.length(int64(order.Uint32(d.next(4))), 1))
			_, _ = io.ReadFull(d, name) // the text's read then fails too
			if _, err := io.ReadFull(d, text); err != nil {
				return errTorn
			}
			s.texts.restore(string(name), string(text))
		default:
			return fmt.Errorf("%w: it has a record %q", errTorn, kind)
		}
	}
	return d.err
}
