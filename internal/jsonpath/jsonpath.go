// Package jsonpath finds the values at some paths of a JSON text, in one pass
// and without keeping the rest.
package jsonpath

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/go-faster/jx"
)

// Check returns an error unless a text is a path: names or list positions, joined by dots.
func Check(path string) error {
	if slices.Contains(strings.Split(path, "."), "") || strings.ContainsAny(path, "$[]{}* ") {
		return fmt.Errorf("%q is not a path: join names and list positions with dots, as in user.email or items.0.id", path)
	}
	return nil
}

// Set is some paths. Each is known by its position in the arguments of [NewSet].
type Set struct{ root node }

type node struct {
	name     []byte
	index    int // the name as a list position, or -1
	path     int // that ends here, or -1
	children []*node
}

// NewSet compiles paths that differ from each other.
func NewSet(paths ...string) *Set {
	s := &Set{node{path: -1}}
	for i, path := range paths {
		at := &s.root
		for name := range strings.SplitSeq(path, ".") {
			at = at.child(name)
		}
		at.path = i
	}
	return s
}

func (n *node) child(name string) *node {
	for _, child := range n.children {
		if string(child.name) == name {
			return child
		}
	}
	child := &node{name: []byte(name), index: -1, path: -1}
	if index, err := strconv.Atoi(name); err == nil {
		child.index = index
	}
	n.children = append(n.children, child)
	return child
}

// Visitor is told what a walk finds. Only Found is required.
type Visitor struct {
	// Found must read or skip the value at a path.
	Found func(path int, d *jx.Decoder) error

	// Other must read or skip a value that is on no path. name is nil within a list.
	Other func(name []byte, d *jx.Decoder) error

	// Ambiguous is told of a path that parsers disagree on, because one of its
	// names comes twice or in another letter case.
	Ambiguous func(path int, how string)

	// Document is called after each whole document.
	Document func()
}

// Walk reads documents until the text ends. The items of a list at the top are
// documents too, as in a batch, unless a path begins with a position.
func (s *Set) Walk(d *jx.Decoder, v *Visitor) error {
	document := func(d *jx.Decoder) error {
		err := s.root.descend(d, v)
		if err == nil && v.Document != nil {
			v.Document()
		}
		return err
	}
	isBatch := !slices.ContainsFunc(s.root.children, func(child *node) bool { return child.index >= 0 })
	for {
		var err error
		switch next := d.Next(); {
		case next == jx.Invalid:
			return end(d)
		case next == jx.Array && isBatch:
			err = d.Arr(document)
		default:
			err = document(d)
		}
		if err != nil {
			return err
		}
	}
}

// end returns nil if nothing is left to read.
func end(d *jx.Decoder) error {
	if err := d.Skip(); err != io.EOF { //nolint:errorlint // a wrapped one is an end within a value
		return err
	}
	return nil
}

func (n *node) visit(d *jx.Decoder, v *Visitor) error {
	switch {
	case n.path < 0:
		return n.descend(d, v)
	case len(n.children) == 0:
		return v.Found(n.path, d)
	}
	raw, err := d.Raw()
	if err != nil {
		return err
	}
	return cmp.Or(v.Found(n.path, jx.DecodeBytes(raw)), n.descend(jx.DecodeBytes(raw), v))
}

func (n *node) descend(d *jx.Decoder, v *Visitor) error {
	switch d.Next() {
	case jx.Object:
		var seen []*node
		return d.ObjBytes(func(d *jx.Decoder, name []byte) error {
			var match *node
			for _, child := range n.children {
				if bytes.Equal(child.name, name) {
					match = child
				}
			}
			if v.Ambiguous != nil {
				seen = n.checkName(name, match, seen, v)
			}
			return match.visitOrSkip(name, d, v)
		})
	case jx.Array:
		position := -1
		return d.Arr(func(d *jx.Decoder) error {
			position++
			var match *node
			for _, child := range n.children {
				if child.index == position {
					match = child
				}
			}
			return match.visitOrSkip(nil, d, v)
		})
	}
	return (*node)(nil).visitOrSkip(n.name, d, v)
}

func (n *node) visitOrSkip(name []byte, d *jx.Decoder, v *Visitor) error {
	switch {
	case n != nil:
		return n.visit(d, v)
	case v.Other != nil:
		return v.Other(name, d)
	}
	return d.Skip()
}

// checkName reports the paths that a member of an object makes ambiguous, and
// returns the children that the object has had so far.
func (n *node) checkName(name []byte, match *node, seen []*node, v *Visitor) []*node {
	for _, child := range n.children {
		switch {
		case child != match && bytes.EqualFold(child.name, name):
			child.report(v, "is written in another letter case")
		case child == match && slices.Contains(seen, child):
			child.report(v, "was sent twice")
		case child == match:
			seen = append(seen, child)
		}
	}
	return seen
}

func (n *node) report(v *Visitor, how string) {
	if n.path >= 0 {
		v.Ambiguous(n.path, how)
	}
	for _, child := range n.children {
		child.report(v, how)
	}
}
