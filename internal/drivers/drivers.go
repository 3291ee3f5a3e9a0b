// Package drivers opens a pool on the driver that a database's URL names. It is for the programs that link both.
package drivers

import (
	"database/sql"

	"example.com/millrace/app/pgxdb"
	"example.com/millrace/app/pqdb"
	"example.com/millrace/internal/connect"
)

// Options shape a pool.
type Options = connect.Options

// Default opens a URL that names no driver. Only internal/testenv changes it, to run whole suites on another.
var Default = pqdb.Open

// Open returns a pool, which the caller closes. It does not connect.
func Open(url string, o Options) (*sql.DB, error) {
	switch connect.DriverName(url) {
	case "pgx":
		return pgxdb.Open(url, o)
	case "pq":
		return pqdb.Open(url, o)
	}
	return Default(url, o) // It also says what is wrong with a URL, such as an unknown driver.
}
