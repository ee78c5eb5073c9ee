package accesslog

import (
	"bufio"
	"cmp"
	"container/heap"
	"encoding/binary"
	"errors"
	"io"
	"slices"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/spool"
)

// runSize is how many bytes of entries are sorted in memory.
var runSize = 16 << 20

// batch is some encoded entries.
type batch struct {
	data    []byte
	records []record
}

type record struct {
	start    int64
	from, to uint32 // in the data
}

// sorter is a merge sort on disk. A log is in the order of its requests' ends, and a
// WebSocket can end days after it began, so no window of lines in memory would do.
type sorter struct {
	batch
	file    spool.File
	runEnds []int64
}

func (s *sorter) add(b *batch) error {
	for _, r := range b.records {
		s.records = append(s.records, record{r.start, r.from + uint32(len(s.data)), r.to + uint32(len(s.data))})
	}
	if s.data = append(s.data, b.data...); len(s.data) < runSize {
		return nil
	}
	return s.writeRun()
}

const headerSize = 8 + 4 // a record's start and length

func (s *sorter) writeRun() error {
	slices.SortFunc(s.records, func(a, b record) int { return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(a.from, b.from)) })
	header := make([]byte, 0, headerSize)
	for _, r := range s.records {
		s.file.Append(binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(header, uint64(r.start)), r.to-r.from))
		s.file.Append(s.data[r.from:r.to])
	}
	s.data, s.records, s.runEnds = s.data[:0], s.records[:0], append(s.runEnds, s.file.Size())
	return s.file.Flush()
}

// Each calls a function with every entry, by their starts. Those that started together keep the order in which they were read.
func (s *sorter) Each(use func(*Entry)) error {
	if err := s.writeRun(); err != nil {
		return err
	}
	s.batch = batch{}
	var open runs
	var start int64
	for number, end := range s.runEnds {
		r := &run{number: number, reader: s.file.Reader(start, end)}
		start = end
		if err := r.next(); err == nil {
			heap.Push(&open, r)
		} else if !errors.Is(err, io.EOF) {
			return err
		}
	}
	for len(open) > 0 {
		e := new(Entry)
		e.decode(open[0].start, open[0].record)
		use(e)
		switch err := open[0].next(); {
		case err == nil:
			heap.Fix(&open, 0)
		case errors.Is(err, io.EOF):
			heap.Pop(&open)
		default:
			return err
		}
	}
	return nil
}

// Close deletes the temporary file.
func (s *sorter) Close() { s.file.Close() }

// run is a sorted part of the file, and its first record that has not been used.
type run struct {
	number int
	reader *bufio.Reader
	start  int64
	record []byte
}

func (r *run) next() error {
	header, err := r.reader.Peek(headerSize)
	if err != nil {
		return err
	}
	size := int(binary.LittleEndian.Uint32(header[8:]))
	r.start, r.record = int64(binary.LittleEndian.Uint64(header)), slices.Grow(r.record[:0], size)[:size]
	_, _ = r.reader.Discard(headerSize) // it is in the buffer
	_, err = io.ReadFull(r.reader, r.record)
	return err
}

// runs is a [heap.Interface].
type runs []*run

func (h runs) Len() int      { return len(h) }
func (h runs) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h *runs) Push(r any)   { *h = append(*h, r.(*run)) }

func (h runs) Less(i, j int) bool {
	return cmp.Or(cmp.Compare(h[i].start, h[j].start), cmp.Compare(h[i].number, h[j].number)) < 0
}

func (h *runs) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}
