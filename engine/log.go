package engine

// Log is state that grows: a sequence with stable indexes from 1, which grows
// at the back and shrinks at either end. A nil Log is empty.
type Log struct {
	entries []LogEntry
	offset  int64 // entries[0] has index offset+1
}

// LogEntry is one element of a Log.
type LogEntry struct {
	Time, Units int64
}

// NewLog returns a log that takes over some entries, as [Log.Entries] has returned them.
func NewLog(first int64, entries []LogEntry) *Log { return &Log{entries: entries, offset: first - 1} }

// Entries returns those that the log keeps, and the index of the first. They are not a copy.
func (l *Log) Entries() (first int64, entries []LogEntry) { return l.offset + 1, l.entries }

// Last returns the index of the newest entry, or 0 if there never was one.
func (l *Log) Last() int64 {
	if l == nil {
		return 0
	}
	return l.offset + int64(len(l.entries))
}

// At returns the entry at an index that has not been dropped.
func (l *Log) At(index int64) *LogEntry {
	return &l.entries[index-l.offset-1]
}

// Append adds an entry and returns the log, which is new if l was nil.
func (l *Log) Append(entry LogEntry) *Log {
	if l == nil {
		l = new(Log)
	}
	l.entries = append(l.entries, entry)
	return l
}

// Drop lets go of the entries before an index.
func (l *Log) Drop(before int64) {
	// Moving the rest only once half is dead keeps the work constant for each entry.
	dead := before - l.offset - 1
	if dead*2 < int64(len(l.entries)) {
		return
	}
	live := l.entries[dead:]
	if cap(l.entries) > 4*len(live)+4 {
		l.entries = make([]LogEntry, 0, 2*len(live))
	}
	l.entries = append(l.entries[:0], live...)
	l.offset += dead
}

// Truncate removes the entries after an index, which is not among the dropped.
func (l *Log) Truncate(last int64) {
	l.entries = l.entries[:last-l.offset]
}

// Bytes returns the memory that the entries take.
func (l *Log) Bytes() int {
	const entryBytes = 16
	if l == nil {
		return 0
	}
	return cap(l.entries) * entryBytes
}
