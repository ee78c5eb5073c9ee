package engine

import "time"

// Clock tells the time and runs timers. Tests and simulations replace it.
type Clock interface {
	Now() time.Time
	AfterFunc(d time.Duration, f func()) Timer
}

// Scheduler is a [Clock] for a simulation that runs one request at a time, and so must know when one waits.
type Scheduler interface {
	Clock

	// Waker returns a function that lets the running request go on after Park. It must not block.
	Waker() func()

	// Park lets other requests run. It may return before it was woken.
	Park()
}

// Timer is a call that a [Clock] has yet to make.
type Timer interface{ Stop() bool }

// SystemClock is the real [Clock].
type SystemClock struct{}

// Now implements [Clock].
func (SystemClock) Now() time.Time { return time.Now() }

// AfterFunc implements [Clock].
func (SystemClock) AfterFunc(d time.Duration, f func()) Timer { return time.AfterFunc(d, f) }
