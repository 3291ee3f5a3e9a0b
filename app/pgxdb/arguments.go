package pgxdb

import (
	"database/sql/driver"
	"reflect"
	"time"
)

// copier copies a held statement's arguments, since their caller is free to change them once it has its answer.
type copier struct{ bytes int }

// arguments reports false if any has a form that it cannot be sure of, such as a map.
func (c *copier) arguments(args []driver.NamedValue) ([]any, bool) {
	copies := make([]any, len(args))
	for i, arg := range args {
		var ok bool
		if copies[i], ok = c.argument(arg.Value); !ok || isOption(arg.Value) {
			return nil, false
		}
	}
	return copies, true
}

func (c *copier) argument(arg any) (any, bool) {
	switch arg := arg.(type) {
	case nil, bool, int, int64:
		return arg, true
	case string:
		c.bytes += len(arg)
		return arg, true
	}
	if copied, ok := c.value(reflect.ValueOf(arg)); ok {
		return copied.Interface(), true
	}
	if valuer, ok := arg.(driver.Valuer); ok { // such as a decimal number
		if value, err := valuer.Value(); err == nil && driver.IsValue(value) {
			return c.argument(value)
		}
	}
	return nil, false
}

// value copies what holds no reference, a pointer to such a thing, and a list of any of those.
func (c *copier) value(v reflect.Value) (reflect.Value, bool) {
	t := v.Type()
	switch kind := t.Kind(); {
	case kind == reflect.String:
		c.bytes += v.Len()
		return v, true
	case holdsNoReference(t):
		c.bytes += int(t.Size())
		return v, true
	case kind != reflect.Pointer && kind != reflect.Slice:
		return v, false
	case v.IsNil():
		return v, true
	case kind == reflect.Pointer:
		pointee, ok := c.value(v.Elem())
		copied := reflect.New(t.Elem())
		copied.Elem().Set(pointee)
		return copied.Convert(t), ok
	}

	copied := reflect.MakeSlice(t, v.Len(), v.Len())
	if t.Elem().Kind() != reflect.String && holdsNoReference(t.Elem()) {
		c.bytes += reflect.Copy(copied, v) * int(t.Elem().Size())
		return copied, true
	}
	for i := range v.Len() {
		item, ok := c.value(v.Index(i))
		if !ok {
			return v, false
		}
		copied.Index(i).Set(item)
	}
	return copied, true
}

// holdsNoReference also takes a string and a time, since what they refer to never changes.
func holdsNoReference(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Map, reflect.Interface, reflect.Func, reflect.Chan, reflect.UnsafePointer:
		return false
	case reflect.Array:
		return holdsNoReference(t.Elem())
	case reflect.Struct:
		for i := 0; i < t.NumField() && t != reflect.TypeFor[time.Time](); i++ {
			if !holdsNoReference(t.Field(i).Type) {
				return false
			}
		}
	}
	return true
}
