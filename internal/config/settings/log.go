package settings

import (
	"io"
	"log/slog"
)

// Log is the logging section of a daemon's config.
type Log struct {
	Level  slog.Level `key:"level" flag:"log-level" help:"debug, info, warn or error"`
	Format LogFormat  `key:"format" flag:"log-format" help:"text or json"`
}

// LogFormat is how log lines are written.
type LogFormat string

// The log formats. Both escape control characters.
const (
	LogText LogFormat = "text"
	LogJSON LogFormat = "json"
)

// UnmarshalText implements encoding.TextUnmarshaler.
func (f *LogFormat) UnmarshalText(value []byte) error { return Choose(f, value, LogText, LogJSON) }

// Logger returns a logger that writes to w.
func (l Log) Logger(w io.Writer) *slog.Logger {
	options := &slog.HandlerOptions{Level: l.Level, ReplaceAttr: func(_ []string, attr slog.Attr) slog.Attr {
		if attr.Value.Kind() == slog.KindTime {
			attr.Value = slog.TimeValue(attr.Value.Time().UTC())
		}
		return attr
	}}
	if l.Format == LogJSON {
		return slog.New(slog.NewJSONHandler(w, options))
	}
	return slog.New(slog.NewTextHandler(w, options))
}
