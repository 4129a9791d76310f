//! One way to run a statement on either database.

use sqlx::{
    AssertSqlSafe, Database, Decode, Encode, Executor, Postgres, Row as _, Sqlite, Type, pool::PoolConnection,
    postgres::PgRow, query::Query, sqlite::SqliteRow,
};

/// Dropping it without a commit rolls it back.
pub enum Transaction {
    /// SQLite needs no transaction for a statement that reads.
    SqliteReader(PoolConnection<Sqlite>),
    Sqlite(sqlx::Transaction<'static, Sqlite>),
    Postgres(sqlx::Transaction<'static, Postgres>, Statements),
}

/// Whether PostgreSQL keeps a statement's plan, which saves a round trip each time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Statements {
    Kept,
    /// Behind a pooler such as PgBouncer, the next transaction may get a connection on which a statement's name means
    /// something else.
    Unnamed,
}

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Text(&'a str),
    Number(Option<i64>),
    Bytes(&'a [u8]),
}

/// The values for `$1`, `$2` and so on.
macro_rules! values {
    ($($value:expr),* $(,)?) => { &[$($crate::ledger::sql::Value::from($value)),*] };
}
pub(super) use values;

pub enum Row {
    Sqlite(SqliteRow),
    Postgres(PgRow),
}

impl Transaction {
    pub fn is_postgres(&self) -> bool {
        matches!(self, Self::Postgres(..))
    }

    /// Returns how many rows it changed. No caller's text may be part of `sql`.
    pub async fn execute(&mut self, sql: &str, values: &[Value<'_>]) -> sqlx::Result<u64> {
        Ok(match self {
            Self::SqliteReader(connection) => connection.execute(query(sql, values)).await?.rows_affected(),
            Self::Sqlite(transaction) => transaction.execute(query(sql, values)).await?.rows_affected(),
            Self::Postgres(transaction, statements) => {
                transaction.execute(statements.query(sql, values)).await?.rows_affected()
            }
        })
    }

    pub async fn fetch(&mut self, sql: &str, values: &[Value<'_>]) -> sqlx::Result<Vec<Row>> {
        let rows = match self {
            Self::SqliteReader(connection) => connection.fetch_all(query(sql, values)).await?,
            Self::Sqlite(transaction) => transaction.fetch_all(query(sql, values)).await?,
            Self::Postgres(transaction, statements) => {
                let rows = transaction.fetch_all(statements.query(sql, values)).await?;
                return Ok(rows.into_iter().map(Row::Postgres).collect());
            }
        };
        Ok(rows.into_iter().map(Row::Sqlite).collect())
    }

    pub async fn fetch_first(&mut self, sql: &str, values: &[Value<'_>]) -> sqlx::Result<Option<Row>> {
        Ok(self.fetch(sql, values).await?.into_iter().next())
    }

    /// For a query that always gives one row.
    pub async fn fetch_one(&mut self, sql: &str, values: &[Value<'_>]) -> sqlx::Result<Row> {
        self.fetch_first(sql, values).await?.ok_or(sqlx::Error::RowNotFound)
    }

    /// Keeps other writers that name the same thing out until the commit. SQLite has only one writer anyway.
    pub async fn lock(&mut self, name: &str) -> sqlx::Result<()> {
        if self.is_postgres() {
            self.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", &[name.into()]).await?;
        }
        Ok(())
    }

    /// Runs several statements, which take no values.
    pub async fn run_script(&mut self, sql: &'static str) -> sqlx::Result<()> {
        match self {
            Self::SqliteReader(connection) => connection.execute(sql).await.map(drop),
            Self::Sqlite(transaction) => transaction.execute(sql).await.map(drop),
            Self::Postgres(transaction, _) => transaction.execute(sql).await.map(drop),
        }
    }

    /// Commits, and returns `result`.
    pub async fn finish<T>(self, result: T) -> sqlx::Result<T> {
        match self {
            Self::SqliteReader(_) => {}
            Self::Sqlite(transaction) => transaction.commit().await?,
            Self::Postgres(transaction, _) => transaction.commit().await?,
        }
        Ok(result)
    }
}

fn query<'q, D: Database>(sql: &str, values: &[Value<'q>]) -> Query<'q, D, D::Arguments>
where
    &'q str: Encode<'q, D> + Type<D>,
    Option<i64>: Encode<'q, D> + Type<D>,
    &'q [u8]: Encode<'q, D> + Type<D>,
{
    values.iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, value| match *value {
        Value::Text(text) => query.bind(text),
        Value::Number(number) => query.bind(number),
        Value::Bytes(bytes) => query.bind(bytes),
    })
}

impl Statements {
    fn query<'q>(self, sql: &str, values: &[Value<'q>]) -> Query<'q, Postgres, <Postgres as Database>::Arguments> {
        query(sql, values).persistent(self == Self::Kept)
    }
}

impl Row {
    pub fn get<T>(&self, column: &str) -> sqlx::Result<T>
    where
        T: for<'r> Decode<'r, Sqlite> + Type<Sqlite> + for<'r> Decode<'r, Postgres> + Type<Postgres>,
    {
        match self {
            Self::Sqlite(row) => row.try_get(column),
            Self::Postgres(row) => row.try_get(column),
        }
    }

    pub fn number(&self, column: &str) -> sqlx::Result<i64> {
        self.get(column)
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text)
    }
}

impl<'a> From<&'a String> for Value<'a> {
    fn from(text: &'a String) -> Self {
        Self::Text(text)
    }
}

impl From<i64> for Value<'_> {
    fn from(number: i64) -> Self {
        Self::Number(Some(number))
    }
}

impl From<Option<i64>> for Value<'_> {
    fn from(number: Option<i64>) -> Self {
        Self::Number(number)
    }
}

impl<'a> From<&'a [u8]> for Value<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self::Bytes(bytes)
    }
}
