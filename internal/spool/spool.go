// Package spool keeps in a temporary file what would make memory grow with the input.
package spool

import (
	"bufio"
	"fmt"
	"io"
	"os"
)

const bufferSize = 64 << 10

// File is written at its end, and can be read anywhere. Only its owner has access.
// The zero value is empty, and it must be closed.
type File struct {
	file   *os.File
	writer *bufio.Writer
	size   int64
	err    error
}

// Append adds some bytes. [File.Flush] reports any error.
func (f *File) Append(data []byte) {
	if f.file == nil && f.err == nil {
		if f.file, f.err = os.CreateTemp("", "caddy-ratelimit-"); f.err == nil {
			_ = os.Remove(f.file.Name()) // so that a killed process leaves nothing; Windows waits for Close
			f.writer = bufio.NewWriterSize(f.file, bufferSize)
		}
	}
	if f.err == nil {
		_, f.err = f.writer.Write(data)
		f.size += int64(len(data))
	}
}

// Size returns how much has been appended.
func (f *File) Size() int64 { return f.size }

// Flush must come before reading.
func (f *File) Flush() error {
	if f.err == nil && f.file != nil {
		f.err = f.writer.Flush()
	}
	if f.err != nil {
		return fmt.Errorf("a temporary file cannot be written, so set TMPDIR to a folder with room: %w", f.err)
	}
	return nil
}

// Reader returns the part from one offset to another.
func (f *File) Reader(from, to int64) *bufio.Reader {
	return bufio.NewReaderSize(io.NewSectionReader(f.file, from, to-from), bufferSize)
}

// Close deletes the file.
func (f *File) Close() {
	if f.file != nil {
		_ = f.file.Close()           // nothing in it is needed any more
		_ = os.Remove(f.file.Name()) // on most systems it is gone already
	}
}
