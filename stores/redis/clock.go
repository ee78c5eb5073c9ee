package redis

import (
	"strconv"
	"strings"
	"time"
)

// serverTime guesses the server's time, around which a call sends the starts of
// calendar windows. The guess may be a whole window off.
func (s *Store) serverTime() int64 {
	if s.options.Clock != nil {
		return s.options.Clock().UnixMicro()
	}
	return time.Now().UnixMicro() + s.clockSkew.Load()
}

// learnClock reports whether a call did not run because that guess was too far
// off. It then corrects it.
func (s *Store) learnClock(err error) bool {
	_, digits, found := strings.Cut(err.Error(), "UNDECIDED CLOCK ")
	now, notANumber := strconv.ParseInt(digits, 10, 64)
	if !found || notANumber != nil {
		return false
	}
	s.clockSkew.Store(now - time.Now().UnixMicro())
	return true
}
